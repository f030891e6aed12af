package spec

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The flags of `run` are read by the same functions as the keys of a file.

func word(text string) (string, error) { return text, nil }

// Whole reads a whole number.
func Whole(text string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%.80q is not a whole number of 0 or more", text)
	}
	return uint32(n), nil
}

// Priority reads a priority.
func Priority(text string) (uint32, error) {
	n, err := Whole(text)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%.80q is not a whole number from 1 to %d; lower goes first", text, fleet.MaxPriority)
	}
	return n, nil
}

// Cores reads a number of cores, in thousandths.
func Cores(text string) (uint32, error) {
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || !(n >= 0.001 && n*1000 <= math.MaxUint32) {
		return 0, fmt.Errorf("%.80q is not a number of cores; write one from 0.001 up, such as 0.5 or 4", text)
	}
	return uint32(math.Round(n * 1000)), nil
}

func truth(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%.80q is neither true nor false", text)
}

// Duration reads a duration.
func Duration(text string) (*durationpb.Duration, error) {
	d, err := units.ParseDuration(text)
	return durationpb.New(d), err
}

// TimeLimit reads a duration, or one of Slurm's words for no limit.
func TimeLimit(text string) (*durationpb.Duration, error) {
	if word := strings.ToLower(text); word == "unlimited" || word == "infinite" {
		text = "0"
	}
	return Duration(text)
}

// Signal reads a signal's name.
func Signal(text string) (string, error) {
	if text == "" {
		return "", errors.New("is empty; write one such as TERM")
	}
	return strings.TrimPrefix(strings.ToUpper(text), "SIG"), nil
}

// Migrate reads a mode.
func Migrate(text string) (pb.Migrate, error) { return choice[pb.Migrate](text, "mode") }

// Fallback reads what becomes of a process that cannot be carried.
func Fallback(text string) (pb.Fallback, error) { return choice[pb.Fallback](text, "fallback") }

// OnError reads what is to follow a failure.
func OnError(text string) (pb.OnError, error) { return choice[pb.OnError](text, "choice") }

// choice reads a value of an enumeration by its word.
func choice[E interface {
	~int32
	protoreflect.Enum
}](text, noun string) (E, error) {
	var words []string
	for value := E(1); int(value) < value.Descriptor().Values().Len(); value++ {
		if words = append(words, fleet.Word(value)); strings.EqualFold(text, fleet.Word(value)) {
			return value, nil
		}
	}
	return 0, fmt.Errorf("there is no %s %.80q; %s", noun, text, suggest.Hint(text, noun+"s", words))
}

// Reform reads whether a group re-forms by itself.
func Reform(text string) (bool, error) {
	if word := strings.ToLower(text); word == "auto" || word == "manual" {
		return word == "auto", nil
	}
	return false, fmt.Errorf("%.80q is neither auto nor manual", text)
}

// Moment reads a date and time, a time of the day or the week that is still to come, or a duration from now.
// One without a zone is local.
func Moment(text string) (*timestamppb.Timestamp, error) {
	return momentAfter(time.Now(), text)
}

var namedTimes = map[string]string{"now": "0", "noon": "12:00", "midnight": "00:00"}

// cutDay takes tomorrow, or a day of the week, off the front of a time of day. A day by itself stands for its start.
func cutDay(now time.Time, typed string) (isDay func(time.Time) bool, hour string) {
	names := map[string]time.Weekday{"tomorrow": (now.Weekday() + 1) % 7}
	for day := time.Sunday; day <= time.Saturday; day++ {
		name := strings.ToLower(day.String())
		names[name], names[name[:3]] = day, day
	}
	for end := len(typed); end > 0; end-- {
		if day, ok := names[typed[:end]]; ok {
			hour = typed[end:]
			return func(at time.Time) bool { return at.Weekday() == day }, cmp.Or(namedTimes[hour], hour, "00:00")
		}
	}
	return func(time.Time) bool { return true }, typed
}

func momentAfter(now time.Time, text string) (*timestamppb.Timestamp, error) {
	typed := strings.ToLower(strings.ReplaceAll(text, " ", ""))
	typed = cmp.Or(namedTimes[typed], typed)
	isDay, hour := cutDay(now, typed)
	if clock, ok := units.ParseClock(hour); ok {
		at := time.Date(now.Year(), now.Month(), now.Day(), clock.Hour(), clock.Minute(), clock.Second(), 0, time.Local)
		for at.Before(now) || !isDay(at) {
			at = at.AddDate(0, 0, 1)
		}
		return timestamppb.New(at), nil
	}
	// Without a plus, 25:00:00 or 12-24 is likelier to be a mistaken time or date than a duration.
	length, relative := strings.CutPrefix(strings.TrimPrefix(typed, "now"), "+")
	if after, err := units.ParseDuration(length); relative || err == nil && !strings.ContainsAny(length, ":-") {
		return timestamppb.New(now.Add(after)), err
	}
	typed = strings.NewReplacer(" ", "T", "/", "-").Replace(strings.ToUpper(text))
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, typed, time.Local); err == nil && at.Year() > 0 {
			return timestamppb.New(at), nil
		}
	}
	return nil, fmt.Errorf("%.80q is not a time; write one such as 19:00, fri 18:00, +2h or 2030-01-31 19:00", text)
}
