// Package pluginhost calls a site's plugin, and turns what it says into answers of a bounded size. The leader uses it
// for rules, and a site's program for its Go plugin. It does no I/O and reads no clock.
package pluginhost

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/sublet/sublet/plugin"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The bounds of what a plugin says, and is given.
const (
	MaxHours        = 1e9
	MaxDependencies = 8
	MaxText         = 300
	MaxReportBytes  = 64 << 10
	MaxDataBytes    = 256 << 10
	// PageTasks and PageBytes bound the tasks, or the answers, in one message.
	PageTasks = 200
	PageBytes = 64 << 10
)

// Ask has a plugin judge a task. What fails is left out, and the rest still counts.
func Ask(p plugin.Plugin, t *plugin.Task) *pb.PluginAnswer {
	answer := &pb.PluginAnswer{Id: t.ID}
	errDependencies := guard(func() error {
		dependencies, err := p.Dependencies(t)
		for _, d := range dependencies {
			answer.Dependencies = append(answer.Dependencies, &pb.PluginDependency{Name: d.Name, Why: d.Why})
		}
		return err
	})
	errPrecedence := guard(func() error {
		hours, err := p.Precedence(t)
		if why, ok := errors.AsType[plugin.Unavailable](err); ok {
			answer.Unavailable = cmp.Or(string(why), "it has no answer yet")
			return nil
		}
		if err == nil {
			answer.Hours = hours + p.Standing(t.Association)
		}
		return err
	})
	if err := cmp.Or(errDependencies, errPrecedence); err != nil {
		answer.Failure = cmp.Or(err.Error(), "an error with no text")
	}
	return Bound(answer)
}

// Bound brings an answer within the bounds, in place.
func Bound(a *pb.PluginAnswer) *pb.PluginAnswer {
	if math.IsNaN(a.GetHours()) {
		a.Hours, a.Failure = 0, "its precedence is no number"
	}
	a.Hours = min(max(a.GetHours(), -MaxHours), MaxHours)
	a.Refusal, a.Unavailable, a.Failure = Clip(a.GetRefusal()), Clip(a.GetUnavailable()), Clip(a.GetFailure())
	a.Dependencies = a.Dependencies[:min(len(a.Dependencies), MaxDependencies)]
	for _, d := range a.GetDependencies() {
		d.Name, d.Why = Clip(d.GetName()), Clip(d.GetWhy())
	}
	return a
}

// Clip bounds a plugin's text, and makes it fit for a message.
func Clip(text string) string { return strings.ToValidUTF8(text[:min(len(text), MaxText)], "") }

type panicked struct{ value any }

func (p panicked) Error() string { return fmt.Sprint("panic: ", p.value) }

func guard(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = panicked{value}
		}
	}()
	return call()
}
