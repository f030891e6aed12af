// Package sim answers "what if" by running sublet's real decision code on virtual time.
//
// It models only the world around that code: members, owners and recorded workloads. It holds no
// scheduling rule of its own, so a result says something about the product. It reads no clock and
// never depends on map order: the same input and seed always give the same result.
package sim
