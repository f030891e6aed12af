// Planted puts each of some bugs into sublet in turn, and checks that the simulation of faults catches it.
// It runs from the root of the repository.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"

	"github.com/sublet/sublet/e2e/overlay"
)

const core, plan, simulation = "internal/core", "services/member-agent/reconcile", "internal/sim/faults"

var bugs = []struct {
	name string
	edit overlay.Edit
	// caught is what the simulation must say.
	caught string
}{
	{"no fence", overlay.Replace(simulation, "if revision != w.store.revision {", "if false {"),
		"two leaders have written"},
	{"the source is released before the copy is durable", overlay.Replace(core, "case whole && ls.all(", "case ls.all("),
		"the last copy"},
	{"a fresh target starts before its source has stopped", overlay.Replace(core,
		"case !ls.all(func(l leg) bool { return l.source.Stopped() }):", ""), "is exclusive, and runs on"},
	{"a lease is not waited for", overlay.Replace(core, "return lease + lease/100 + LeaseSlack", "return lease * 0"),
		"is exclusive, and runs on"},
	{"an agent obeys older orders", overlay.Replace(plan, "b.GetVersion())) < 0", "b.GetVersion())) < -1"), ""},
	{"a guest starts before its copy is whole", overlay.Replace(plan, "case !f.Filled:\n\t\treturn Fill",
		"case !f.Filled && !carried(order):\n\t\treturn Fill"), "on part of its files"},
	{"a subtask that has succeeded is started again", overlay.Replace(plan, "last.GetEnded() && last.GetSucceeded() && "+
		"!cutShort(last)", "last == nil && last != nil"), "has finished, and runs again"},
	{"a step ends while its subtasks still run", overlay.Replace(core, "case placed ||",
		"case placed && t.GetStep() == t.GetSteps() ||"), "of step . is recorded as a success"},
	{"a guest that is stopping books nothing", overlay.Replace("internal/core/fleet", "if p.GetState() == "+
		"pb.PlacementState_PLACEMENT_STATE_STOPPED && p.GetHalt() != pb.Halt_HALT_FORCED_OFF {\n\t\treturn Bookings{",
		"if p.GetHalt() != pb.Halt_HALT_UNSPECIFIED {\n\t\treturn Bookings{"), "is overbooked"},
	{"a new leader forgets the move budget",
		overlay.Replace(core, "s.rebalancer.Inherit(doc.Head.GetMoveAges(), now.Elapsed)", ""), "over the budget"},
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	dir, err := os.MkdirTemp("", "sublet-planted-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	var missed []error
	for _, bug := range bugs {
		edited, err := overlay.Write(dir, []overlay.Edit{bug.edit})
		if err != nil {
			return fmt.Errorf("%s: %w", bug.name, err)
		}
		// The test fails if all is well.
		output, _ := exec.CommandContext(context.Background(), "go", "test", "-overlay="+edited, "-vet=off", "-count=1",
			"-run=^TestSeeds$", "./"+simulation, "-seeds=2000").CombinedOutput()
		found := regexp.MustCompile(`seed \d+: at [^;]*(` + bug.caught + `)[^;]*`).Find(output)
		if found == nil {
			missed, found = append(missed, fmt.Errorf("%s\nthe bug %q was missed", output, bug.name)), []byte("MISSED")
		}
		fmt.Printf("%-52s %s\n", bug.name, found)
	}
	return errors.Join(missed...)
}
