package sim

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	swfFields = 12
	maxJobs   = 2_000_000
	// maxSWFNumber is over thirty years in seconds.
	maxSWFNumber = 1e9
)

// Job is a line of a log in the Standard Workload Format.
type Job struct {
	Submit, Run, Asked time.Duration
	Processors         int
	User               string
}

// Log is a machine's size, and its jobs in order of submission.
type Log struct {
	Processors int
	Jobs       []Job
}

// ReadSWF drops jobs that lack a run time, a time asked or a width, or are wider than the machine. A run is cut to the
// time asked. With processors at zero, the machine is as the header says, or else as wide as its widest job.
func ReadSWF(path string, processors int) (log Log, err error) {
	text, err := readText(path, maxInputBytes)
	if err != nil {
		return log, err
	}
	header, number, widest := map[string]int{}, 0, 0
	for line := range strings.Lines(text) {
		if number, line = number+1, strings.TrimSpace(line); len(log.Jobs) > maxJobs {
			break
		}
		if comment, is := strings.CutPrefix(line, ";"); is || line == "" {
			if key, value, _ := strings.Cut(strings.TrimSpace(comment), ":"); key == "MaxProcs" || key == "MaxNodes" {
				header[key], _ = strconv.Atoi(strings.TrimSpace(value)) // Then it says nothing.
			}
			continue
		}
		job, err := parseJob(line)
		if err != nil {
			return log, fmt.Errorf("%s:%d: %w; check that the file is in the Standard Workload Format", path, number, err)
		}
		if job.Run > 0 && job.Processors > 0 && job.Submit >= 0 {
			log.Jobs, widest = append(log.Jobs, job), max(widest, job.Processors)
		}
	}
	log.Processors = cmp.Or(processors, max(header["MaxProcs"], 0), max(header["MaxNodes"], 0), widest)
	log.Jobs = slices.DeleteFunc(log.Jobs, func(j Job) bool { return j.Processors > log.Processors })
	slices.SortStableFunc(log.Jobs, func(a, b Job) int { return cmp.Compare(a.Submit, b.Submit) })
	if len(log.Jobs) == 0 || len(log.Jobs) > maxJobs {
		return log, fmt.Errorf("%s must have from 1 to %d jobs that give a run time, a time asked and a width that fits",
			path, maxJobs)
	}
	return log, nil
}

func parseJob(line string) (Job, error) {
	words := strings.Fields(line)
	if len(words) < swfFields {
		return Job{}, fmt.Errorf("it has %d fields, and a job has at least %d", len(words), swfFields)
	}
	var field [swfFields + 1]float64
	for _, i := range []int{2, 4, 5, 8, 9, 12} {
		n, err := strconv.ParseFloat(words[i-1], 64)
		if field[i] = n; err != nil || !(n <= maxSWFNumber && n >= -maxSWFNumber) {
			return Job{}, fmt.Errorf("field %d, %.40q, is not a number up to %.0f", i, words[i-1], maxSWFNumber)
		}
	}
	seconds := func(n float64) time.Duration { return time.Duration(n) * time.Second }
	return Job{
		Submit: seconds(field[2]), Run: seconds(min(field[4], field[9])), Asked: seconds(field[9]),
		Processors: int(cmp.Or(max(field[8], 0), field[5])), User: fmt.Sprint("u", int(field[12])),
	}, nil
}
