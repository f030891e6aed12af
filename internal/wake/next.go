package wake

import "time"

var started = time.Now()

// Next returns the time to the next multiple of every since this process started. Loops that pause for that long wake
// together, and waking is most of what an idle process costs.
func Next(every time.Duration) time.Duration { return every - time.Since(started)%every }
