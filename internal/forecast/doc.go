// Package forecast says how many CI runners a pool should keep waiting, and which to start and stop to get there.
//
// A [Model] learns from a history when jobs come, how many at once and each workflow's burst of them, follows the runs
// in progress, and gives each pool a [Target]. [Decide] turns that and the queue into starts and stops. The warm-pool
// service and the simulator share both. The package does no I/O, is given the time, and never depends on the order of
// a map.
package forecast
