//go:build linux

package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/e2e/harness"
	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// describe lists everything about a directory that a move must keep.
func describe(f *harness.Fleet, dir string) string {
	var out strings.Builder
	f.Must(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		f.Must(err)
		info, err := entry.Info()
		f.Must(err)
		link, _ := os.Readlink(path)
		fmt.Fprintln(&out, strings.TrimPrefix(path, dir), info.Mode(), info.ModTime().UnixNano(), link)
		if st := info.Sys().(*syscall.Stat_t); info.Mode().IsRegular() {
			fmt.Fprintf(&out, "  %d bytes, %d names, sparse %v, %.64q\n",
				info.Size(), st.Nlink, st.Blocks*512 < info.Size()/2, strings.Trim(read(path), "\x00"))
		}
		return nil
	}))
	return out.String()
}

func TestFilesKeepBytesModesTimesLinksAndHoles(t *testing.T) {
	t.Parallel()
	f := harness.New(t)
	f.Rootless()
	f.Up(2, harness.Calm...)
	outside := f.Write("outside/secret", "the owner's")
	f.Write("code/run.sh", `#!/bin/sh -e
if test ! -e made; then
	mkdir -p deep/er locked
	echo inner > locked/file; chmod 400 locked/file; chmod 500 locked
	echo private > 'deep/with space and é'; chmod 640 deep/with*; touch -d 2001-02-03T04:05:06.789 deep/with*
	ln run.sh deep/er/hard; ln -s ../run.sh deep/soft; ln -s nowhere dangling; ln -s `+filepath.Dir(outside)+` out
	printf middle | dd of=sparse bs=1M seek=8 2>/dev/null; truncate -s 20M sparse
	mkfifo fifo; touch empty "$(printf 'not\377utf8')" made
fi
exec sleep 600
`)
	f.Apply("{kind: program, name: files, command: [./run.sh], ship: code, ready: {command: [test, -e, made]}, prefer: " +
		"[member=m1]}")
	source := f.AwaitRunning("files", "")
	want, to := describe(f, f.Work(source)), map[string]string{"m1": "m2", "m2": "m1"}[source.GetMember()]
	contains(t, want, "sparse true", "2 names")
	f.Run("move", "files", to)
	if got := describe(f, f.Work(f.AwaitRunning("files", to))); got != want {
		t.Errorf("before:\n%s\nafter:\n%s", want, got)
	}
	f.Await("the source's copy to go", func() bool { _, err := os.Lstat(f.Work(source)); return err != nil })
	if read(outside) != "the owner's" {
		t.Error("a link was followed out of the directory")
	}
}

func TestFailedMoveLeavesTheProgramAtItsSource(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`
kind: program
name: picky
pin: m1
command: [sh, -c, 'if test $SUBLET_MEMBER = m2; then echo junk > state; exit 3; fi; exec "$@"', sh, $GUEST]
ready: {command: "test ${SUBLET_MEMBER} = m1"}`)
	f.AwaitSighting("started", 1)
	f.AwaitRunning("picky", "m1")
	f.Run("unpin", "picky")
	_, stderr, code := f.Try("move", "picky", "m2")
	if contains(t, stderr, "was reverted", "exited with code 3"); code != 1 {
		t.Errorf("move exited with %d", code)
	}
	f.AwaitRunning("picky", "m1")
	if saved, resumed := f.AwaitSighting("saved", 1), f.AwaitSighting("started", 2); resumed.Count != saved.Count {
		t.Errorf("saved %+v, resumed %+v", saved, resumed)
	}
	f.Await("the target's copy to go",
		func() bool { left, _ := filepath.Glob(f.Home + "/members/m2/directories/*"); return len(left) == 0 })
	contains(t, f.Run("trace", "mv1"), "reverted", "failed: on m2")
}

// The stream of logs takes nothing while its servers choose a leader for it, and a move can be made meanwhile.
func TestLastWordsComeBeforeTheSuccessorsFirst(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`
kind: program
name: app
pin: m1
command: [sh, -c, 'trap "echo last on $SUBLET_MEMBER; exit" TERM; echo first on $SUBLET_MEMBER; sleep 600 & wait']`)
	f.AwaitRunning("app", "m1")
	f.AwaitOutput("first on m1", "logs", "app")
	js, err := jetstream.New(f.Bus())
	f.Must(err)
	stream, err := js.Stream(t.Context(), bus.LogsStream)
	f.Must(err)
	limitMessages := func(bytes int32) {
		config := stream.CachedInfo().Config
		config.MaxMsgSize = bytes
		_, err := js.UpdateStream(t.Context(), config)
		f.Must(err)
	}
	limitMessages(1)
	f.Run("pin", "app", "m2")
	f.AwaitOutput("waits for the bus to take the last of its output", "why", "app")
	limitMessages(-1)
	f.AwaitOutput("first on m2", "logs", "app")
	if got, want := f.Run("logs", "app"), "first on m1\nlast on m1\nfirst on m2\n"; got != want {
		t.Errorf("the log is %q, want %q", got, want)
	}
}

func TestUnitStopsProducersFirstAndStartsThemLast(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`
{kind: program, name: sink, pin: m1, command: [$GUEST], ready: {command: "grep -q 'started sink ${SUBLET_MEMBER}' $DIR/witness"}}
---
{kind: program, name: relay, colocate_with: sink, feeds: sink, migrate: fresh, command: [$GUEST], ready: {command: "grep -q 'started relay ${SUBLET_MEMBER}' $DIR/witness"}}
---
{kind: program, name: source, colocate_with: relay, feeds: relay, command: [$GUEST]}`)
	for _, name := range []string{"sink", "relay", "source"} {
		f.AwaitRunning(name, "m1")
	}
	f.Run("pin", "sink", "m2")
	if move := f.AwaitVerdict("mv1"); move.GetState() != pb.MoveState_MOVE_STATE_DONE || len(move.GetPrograms()) != 3 {
		t.Fatalf("the move is %v", move)
	}
	f.AwaitSighting("started", 6)
	var story []string
	for _, s := range f.Witnessed()[3:] {
		if story = append(story, s.What+" "+s.Name); s.What == "started" && (s.Count == 0) != (s.Name == "relay") {
			t.Errorf("only the fresh program should start from nothing: %+v", s)
		}
	}
	want := "stopping source, saved source, stopping relay, saved relay, stopping sink, saved sink, started sink, " +
		"started relay, started source"
	if got := strings.Join(story, ", "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestSetupThatTheSourceNeverFinishedRunsAgain(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`
kind: program
name: app
pin: m1
setup: echo half > built; test $SUBLET_MEMBER = m2 || exec sleep 600; echo whole > built
command: [sh, -c, "cat built; exec sleep 600"]`)
	f.Await("its setup to begin", func() bool { return strings.Contains(f.Run("why", "app"), "running its setup") })
	f.Run("pin", "app", "m2")
	f.AwaitRunning("app", "m2")
	contains(t, f.Run("logs", "app"), "whole")
}

func TestCrashThatLeavesAChildBehindProvesNothing(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`
kind: program
name: app
pin: m1
stop: {grace: 2s}
command: [sh, -c, 'test $SUBLET_MEMBER = m1 && exec sleep 600; trap "" TERM; sleep 600 & exit 1']`)
	f.AwaitRunning("app", "m1")
	f.Run("pin", "app", "m2")
	contains(t, wantVerdict(t, f, pb.MoveState_MOVE_STATE_REVERTED).GetOutcome(), "exited with code 1")
}

func TestWhatAMemberHasIsNotSentAgain(t *testing.T) {
	f := calmFleet(t, 2)
	f.Apply(`
{kind: program, name: here, pin: m1, command: [$GUEST, -payload, 8, -verify]}
---
{kind: program, name: there, pin: m2, command: [$GUEST, -payload, 8, -verify], snapshot_every: 1s}`)
	f.AwaitSighting("started", 2)
	// A member knows a directory's chunks once it has scanned it.
	f.AwaitPlacement("there", "to have a snapshot of its payload",
		func(p *pb.PlacementView) bool { return p.GetSnapshot().GetBytes() > 8<<20 })
	f.Run("pin", "here", "m2")
	if move := f.AwaitVerdict("mv1"); move.GetState() != pb.MoveState_MOVE_STATE_DONE || move.GetBytes() > 1000 {
		t.Errorf("the move is %v", move)
	}
	if resumed := f.AwaitSighting("started", 3); len(f.Witnessed("broken")) > 0 {
		t.Errorf("its payload is damaged: %+v", resumed)
	}
}
