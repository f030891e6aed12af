package control

import (
	"testing"
	"time"

	"github.com/sublet/sublet/internal/core/fleet"
)

// twins is a world with a member m1, and further agents that beat under that name.
type twins struct{ *world }

func newTwins(t *testing.T, program string) twins {
	w := twins{newWorld(t, "m1")}
	w.members["m1"].instance = "first"
	w.pass(time.Second)
	w.start(program)
	return w
}

// ask beats once a second until it is accepted or refused, and returns how long that took and the code.
func (w twins) ask(instance, machine string) (time.Duration, uint32) {
	other := &member{instance: instance}
	for began := w.now.Elapsed; w.now.Elapsed-began < time.Hour; w.pass(time.Second) {
		in := other.beat("m1", w.now.Elapsed)
		in.Beat.Run, in.Beat.Facts.Machine = "run of "+instance, machine
		if code := fleet.CodeOf(w.step(in)[0].Err); code != fleet.TryLater {
			return w.now.Elapsed - began, code
		}
	}
	return time.Hour, fleet.TryLater
}

func TestACopyOfAMemberIsRefusedByAnyLeader(t *testing.T) {
	w := newTwins(t, "name: p")
	for _, copied := range []string{"second", "third", ""} {
		if _, code := w.ask(copied, ""); code != fleet.Duplicate {
			t.Errorf("the copy %q gets %d", copied, code)
		}
		w.takeOver()
	}
	w.pass(time.Second)
	w.want("p@m1:running#1")
	w.has(w.story(), "member.copied")
}

func TestAMemberComesBackAsAnotherInstance(t *testing.T) {
	settings := fleet.DefaultSettings()
	for name, c := range map[string]struct {
		program, instance, machine string
		least, most                time.Duration
	}{
		"restart":           {"name: p, exclusive: true", "first", "", 0, 0},
		"reboot":            {"name: p", "second", "", listenFor, listenFor + time.Second},
		"reboot with lease": {"name: p, exclusive: true", "second", "", settings.Lease(), settings.LostAfter},
		"another machine": {"name: p", "second", "other", settings.LostAfter - time.Second,
			settings.LostAfter + time.Second},
	} {
		w := newTwins(t, c.program)
		delete(w.members, "m1")
		if took, code := w.ask(c.instance, c.machine); code != 0 || took < c.least || took > c.most {
			t.Errorf("%s: it gets %d after %s", name, code, took)
		}
		w.same(w.state.Doc.Members.Get("m1").GetFacts().GetInstance(), c.instance)
	}
}
