package queue

import "time"

// age counts from a fixed moment, so that the passing of time reorders nothing. An array counts from its latest start,
// or an old one would outrank newcomers for ever.
type age struct {
	Base
	epoch  time.Time
	weight float64
}

func (age) Name() string { return "age" }

func (a age) Precedence(t *Ticket) (float64, string) {
	return a.weight * a.epoch.Sub(t.Since).Hours(), ""
}

// drift is what every task has gained since the epoch.
func (a age) drift(now time.Time) float64 { return a.weight * now.Sub(a.epoch).Hours() }
