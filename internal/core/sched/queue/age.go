package queue

import (
	"time"

	"github.com/sublet/sublet/plugin"
)

// age counts from a fixed moment, so that the passing of time reorders nothing. An array counts from its latest start,
// or an old one would outrank newcomers for ever.
type age struct {
	plugin.Base
	epoch  time.Time
	weight float64
}

func (a age) Precedence(t *plugin.Task) (float64, error) {
	return a.weight * a.epoch.Sub(t.Since).Hours(), nil
}

// drift is what every task has gained since the epoch.
func (a age) drift(now time.Time) float64 { return a.weight * now.Sub(a.epoch).Hours() }
