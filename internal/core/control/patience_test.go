package control

import (
	"fmt"
	"hash/crc32"
	"strings"
	"testing"
	"time"
)

// slowly takes one step after a long while. Beats have arrived on time meanwhile, unless the leader was frozen.
func (w *world) slowly(gap time.Duration, frozen bool) {
	inputs := []Input{Regrace{}}
	for left := gap - second; left >= 0; left -= second {
		w.now = Clock{Elapsed: w.now.Elapsed + second, Wall: w.now.Wall.Add(second)}
		for name, m := range w.members {
			if !m.silent && (!frozen || left == 0) {
				inputs = append(inputs, m.beat(name, w.now.Elapsed), Sample{name, m.sample()})
			}
		}
	}
	w.step(inputs...)
}

func TestALeaderThatIsAlwaysSlowNoticesADeath(t *testing.T) {
	for name, frozen := range map[string]bool{"busy": false, "frozen": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "m1", "m2", "m3")
			w.start("name: p, migrate: fresh")
			w.members["m1"].silent = true
			for range 8 {
				w.slowly(4*second, frozen)
			}
			w.want("p@m2:running#2")
			w.same(w.lastEvent("member.down").GetMember(), "m1")
		})
	}
}

func TestALeaderThatIsAlwaysSlowNoticesAnOwner(t *testing.T) {
	w := newWorld(t, "m1")
	w.members["m1"].owner = 1
	for range 5 {
		w.slowly(2*second, false)
	}
	w.wantStory("member.busy")
}

func TestAnOutageAddsNothingToASilence(t *testing.T) {
	w := newWorld(t, "m1", "m2", "m3")
	w.start("name: p, migrate: state")
	w.members["m1"].silent = true
	w.pass(minute)
	w.slowly(time.Hour, true)
	w.pass(minute - 2*second)
	w.want("p@m1:lost#1")
	w.pass(10 * second)
	w.want("p@m2:running#2")
}

func TestGroupsAtOneAddressNeverShareAPort(t *testing.T) {
	// These are the first two names that hash to one port.
	var names []string
	for i, seen := 0, map[uint32]string{}; names == nil; i++ {
		name := fmt.Sprint("g", i)
		port := (crc32.ChecksumIEEE([]byte("testk."+name)) + 1) % masterPorts
		if seen[port] != "" {
			names = []string{seen[port], name}
		}
		seen[port] = name
	}
	w := newWorld(t, "m1", "m2")
	for _, name := range names {
		w.start(strings.Replace(pair, "name: g", "name: "+name+", prefer: [member=m1]", 1))
	}
	a, b := w.state.Doc.Groups.Get("k."+names[0]), w.state.Doc.Groups.Get("k."+names[1])
	if a.GetMasterAddr() != b.GetMasterAddr() || a.GetMasterPort() == b.GetMasterPort() {
		t.Errorf("%v and %v", a, b)
	}
}
