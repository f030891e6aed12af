package queue

import (
	"math"
	"time"
)

const remembered = 5

// History predicts run times from each user's last few. It has an entry for each user of the fleet at most.
// The zero value is ready.
type History struct {
	// The logarithms of run time over time asked, and of the seconds of runs that asked for none.
	parts, seconds map[string][]float64
}

// Ran notes a subtask that has come to its own end. asked is zero if it had no limit.
func (h *History) Ran(user string, asked, ran time.Duration) {
	if h.parts == nil {
		h.parts, h.seconds = map[string][]float64{}, map[string][]float64{}
	}
	into, value := h.seconds, max(ran.Seconds(), 1)
	if asked > 0 {
		into, value = h.parts, min(value/asked.Seconds(), 1)
	}
	into[user] = append(into[user][max(0, len(into[user])-remembered+1):], math.Log(value))
}

// Predict returns zero if there is nothing to go by.
func (h *History) Predict(user string, asked time.Duration) time.Duration {
	logs, unit := h.parts[user], asked
	if asked == 0 {
		logs, unit = h.seconds[user], time.Second
	}
	if len(logs) == 0 {
		return asked
	}
	var sum float64
	for _, value := range logs {
		sum += value
	}
	return max(time.Duration(float64(unit)*math.Exp(sum/float64(len(logs)))), time.Second)
}
