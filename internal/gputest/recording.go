package gputest

import (
	_ "embed" // For the recording.
	"encoding/json"
	"strings"
	"time"
)

//go:embed owner-returns-h100.jsonl
var recording string

// The two PyTorch processes in the recording.
const (
	RecordedGuest = 813
	RecordedOwner = 875
)

// Frame is one reading of the recording.
type Frame struct {
	Seconds   float64 `json:"t_s"`
	Percent   int     `json:"gpu_percent"`
	Processes []struct {
		PID int `json:"pid"`
		MiB int `json:"memory_mib"`
	} `json:"processes"`
	Samples []struct {
		PID     int `json:"pid"`
		Percent int `json:"sm_percent"`
	} `json:"utilization"`
}

// At is the time since the recording began.
func (f Frame) At() time.Duration { return time.Duration(f.Seconds * float64(time.Second)) }

// Recording is 32 s of a real H100 with driver 580. The owner appears at 4.6 s; the guest is locked at 12.8 s and
// off the card at 16.5 s; the owner has left by 26.3 s, and the guest is back at 27.8 s.
func Recording() (frames []Frame) {
	for line := range strings.Lines(recording) {
		var f Frame
		if err := json.Unmarshal([]byte(line), &f); err != nil {
			panic(err)
		}
		frames = append(frames, f)
	}
	return frames
}
