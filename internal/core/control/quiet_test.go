package control

import (
	"fmt"
	"testing"
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func newCrowd(t *testing.T) *world {
	var names []string
	for i := range 200 {
		names = append(names, fmt.Sprint("m", i+1))
	}
	return newWorld(t, names...)
}

// beatQuietly sends a beat in full, and then a quiet one that repeats it.
func (w *world) beatQuietly(name string) Reply {
	m := w.members[name]
	full := m.beat(name, w.now.Elapsed)
	w.step(full)
	return w.repeatQuietly(name, full.Beat.GetNumber())
}

func (w *world) repeatQuietly(name string, repeats uint64) Reply {
	m := w.members[name]
	m.beats++
	beat := &pb.Beat{Run: "r", Number: m.beats, Repeats: repeats, Quiet: true}
	return w.step(Beat{Member: name, Beat: beat, At: w.now.Elapsed})[0]
}

func TestAQuietBeatIsAnsweredOnlyWhenSomethingHangsOnIt(t *testing.T) {
	set := func(name, value string) func(*world) {
		return func(w *world) { w.do(&pb.SetRequest{Values: map[string]string{name: value}}) }
	}
	for what, c := range map[string]struct {
		change   func(*world)
		answered bool
	}{
		"nothing":            {func(*world) {}, false},
		"an ordinary guest":  {func(w *world) { w.start("name: a, require: [member=m1]") }, false},
		"an exclusive guest": {func(w *world) { w.start("name: a, exclusive: true, require: [member=m1]") }, true},
		"a short lease":      {set("lost_after", "10s"), true},
		"a touchy owner":     {set("owner_share", "0.99"), true},
		"a busy owner":       {func(w *world) { w.members["m1"].owner = 1; w.pass(8 * time.Second) }, true},
		"a lost assignment": {func(w *world) {
			w.members["m1"].silent = true
			w.apply("name: a, require: [member=m1]")
		}, true},
	} {
		w := newCrowd(t)
		c.change(w)
		if reply := w.beatQuietly("m1"); reply.Err != nil || (reply.Message != nil) != c.answered {
			t.Errorf("with %s, the answer is %v", what, reply)
		}
	}
	if w := newWorld(t, "m1"); w.beatQuietly("m1").Message == nil {
		t.Error("a small fleet's member gets no answer")
	}
}

func TestAQuietMemberIsMissedAsSoonAsAnyOther(t *testing.T) {
	w := newCrowd(t)
	full := w.members["m1"].beats
	w.members["m1"].silent = true
	for range 5 {
		w.pass(time.Second)
		if reply := w.repeatQuietly("m1", full); reply != (Reply{}) {
			t.Fatalf("it is answered with %v", reply)
		}
	}
	if w.state.view.Loads["m1"] == nil {
		t.Error("its load was forgotten before its next sample was due")
	}
	w.pass(3*time.Second - pace)
	w.wantStory("")
	w.pass(pace)
	w.wantStory("member.down")
}

func TestANewLeaderRefusesAQuietBeat(t *testing.T) {
	w := newCrowd(t)
	w.takeOver()
	if w.repeatQuietly("m1", w.members["m1"].beats).Err == nil {
		t.Error("it took a beat that repeats one which it has never seen")
	}
}
