package definition

import (
	"math"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var shell = regexp.MustCompile(`^(sh|bash|dash|ash|zsh|m?ksh|fish|t?csh)$`)

// Alone reports whether a task is one subtask, and so has one input and one set of ports.
func Alone(work *pb.Program, r *pb.Recipe) bool {
	return len(r.GetSteps()) <= 1 && !slices.ContainsFunc(r.GetSteps(), fleet.Fans) && !work.GetLockstep()
}

// completeInput checks what a user who attaches to a task is given. given is the spec without its defaults.
func completeInput(work *pb.Program, r *pb.Recipe, given *pb.Spec) error {
	spec, command := r.GetSpec(), r.GetSteps()[0].GetCommand()
	key, terminal := "interactive", spec.GetInput() == pb.Input_INPUT_TERMINAL
	if terminal {
		key = "tty"
	}
	const several = "is for a task of one subtask; for one of several, use `sublet %s NAME/INDEX` once it runs"
	switch {
	case pb.Input_name[int32(spec.GetInput())] == "":
		return wrong(key, "is neither a pipe nor a terminal")
	case spec.GetInput() != pb.Input_INPUT_UNSPECIFIED && !Alone(work, r):
		return wrong(key, several, "exec -it")
	case len(r.GetForward()) > 0 && !Alone(work, r):
		return wrong("forward", several, "forward")
	case len(r.GetForward()) > MaxPorts ||
		slices.ContainsFunc(r.GetForward(), func(n uint32) bool { return n > math.MaxUint16 }):
		return wrong("forward", "takes up to %d ports, each a number up to %d", MaxPorts, math.MaxUint16)
	case terminal && fleet.MobilityOf(given).Insists:
		return wrong(key, "a process on a terminal cannot be moved live; leave migrate out")
	}
	// A shell that is waiting for keys ignores the usual signal, and would hold up every move for its whole grace.
	if terminal && given.GetStop().GetSignal() == "" && len(command) > 0 && shell.MatchString(path.Base(command[0])) &&
		!slices.ContainsFunc(command[1:], func(arg string) bool { return !strings.HasPrefix(arg, "-") }) {
		spec.Stop.Signal = "HUP"
	}
	return nil
}
