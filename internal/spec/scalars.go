package spec

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sublet/sublet/internal/fleet"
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

// Signal reads a signal's name.
func Signal(text string) (string, error) {
	if text == "" {
		return "", errors.New("is empty; write one such as TERM")
	}
	return strings.TrimPrefix(strings.ToUpper(text), "SIG"), nil
}

// Migrate reads a mode.
func Migrate(text string) (pb.Migrate, error) {
	mode := pb.Migrate(pb.Migrate_value["MIGRATE_"+strings.ToUpper(text)])
	if mode == pb.Migrate_MIGRATE_UNSPECIFIED {
		return mode, fmt.Errorf("there is no mode %.80q; %s", text, suggest.Hint(text, "modes", []string{"state", "fresh", "never"}))
	}
	return mode, nil
}

// OnError reads what is to follow a failure.
func OnError(text string) (pb.OnError, error) {
	policy := pb.OnError(pb.OnError_value["ON_ERROR_"+strings.ToUpper(text)])
	if policy == pb.OnError_ON_ERROR_UNSPECIFIED {
		return policy, fmt.Errorf("there is no choice %.80q; %s", text, suggest.Hint(text, "choices", []string{"revert", "continue", "wait"}))
	}
	return policy, nil
}

// Reform reads whether a group re-forms by itself.
func Reform(text string) (bool, error) {
	if word := strings.ToLower(text); word == "auto" || word == "manual" {
		return word == "auto", nil
	}
	return false, fmt.Errorf("%.80q is neither auto nor manual", text)
}
