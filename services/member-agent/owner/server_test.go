//go:build linux

package owner

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/proc"
)

// lab is a member with a clock, terminals, interrupts and a logind of its own.
type lab struct {
	*Server
	t            *testing.T
	dir, machine string
	clock        atomic.Int64
	changes      atomic.Int32
	stop         func()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newLab(t *testing.T) *lab {
	l := &lab{t: t, dir: t.TempDir(), machine: t.TempDir(), stop: func() {}}
	t.Setenv("PATH", l.machine+":"+os.Getenv("PATH"))
	check(t, os.Mkdir(filepath.Join(l.machine, "pts"), 0o700))
	l.write("loginctl", "#!/bin/sh\ncat \"$0.$1\"\n")
	l.clock.Store(time.Date(2020, 6, 1, 12, 0, 0, 0, time.Local).UnixNano())
	l.restart()
	t.Cleanup(func() { l.stop() })
	return l
}

func (l *lab) write(name, text string) {
	check(l.t, os.WriteFile(filepath.Join(l.machine, name), []byte(text), 0o700))
}

func (l *lab) time() time.Time { return time.Unix(0, l.clock.Load()) }

func (l *lab) pass(srv time.Duration) { l.clock.Add(int64(srv)) }

func (l *lab) restart() {
	l.stop()
	srv, err := open(Config{
		Dir: l.dir, Member: "m1", Cards: []int{0, 1}, Changed: func() { l.changes.Add(1) },
		InTheWay: func([]int) []string { return nil }, Present: func() []Guest { return nil },
	}, l.time, newKeyboard(l.machine, filepath.Join(l.machine, "interrupts")))
	check(l.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- srv.Run(ctx) }()
	l.Server, l.stop = srv, sync.OnceFunc(func() { cancel(); check(l.t, <-done) })
	l.await("the server to listen", func() bool {
		_, _, err := call(ctx, l.dir, &pb.OwnerRequest{Order: &pb.OwnerRequest_Look{}}, nil)
		return err == nil
	})
}

func (l *lab) await(what string, ok func() bool) {
	l.t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !ok(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			l.t.Fatalf("gave up waiting for %s; the standing is %+v", what, l.Standing())
		}
	}
}

func (l *lab) awaitWithheld(why string) {
	l.t.Helper()
	l.await(fmt.Sprintf("%q", why), func() bool { return l.Standing().Withheld == why })
}

func (l *lab) order(req *pb.OwnerRequest) {
	l.t.Helper()
	if reply, _, err := call(l.t.Context(), l.dir, req, nil); err != nil || reply.GetError() != "" {
		l.t.Fatal(reply, err)
	}
}

func (l *lab) reclaim(length time.Duration, gpus ...uint32) {
	r := &pb.Reclaim{Gpus: gpus}
	if length != 0 {
		r.Until = timestamppb.New(l.time().Add(length))
	}
	l.order(&pb.OwnerRequest{Order: &pb.OwnerRequest_Reclaim{Reclaim: r}})
}

func (l *lab) lend(terms *pb.Lending, fields ...string) {
	l.order(&pb.OwnerRequest{Order: &pb.OwnerRequest_Lend{Lend: &pb.LendingChange{Terms: terms, Fields: fields}}})
}

func TestReclaimsLapseByTheWallClockAndNeverShortenEachOther(t *testing.T) {
	l := newLab(t)
	l.reclaim(2 * time.Hour)
	l.reclaim(time.Hour)
	l.reclaim(0, 1)
	l.reclaim(time.Minute, 1)
	if got := l.changes.Load(); got != 2 {
		t.Errorf("Changed was called %d times", got)
	}
	l.pass(90 * time.Minute)
	if l.restart(); l.Standing().Withheld != reclaimed {
		t.Fatal(l.Standing())
	}
	l.pass(time.Hour)
	if l.awaitWithheld(""); !slices.Equal(l.Standing().Cards, []int{1}) {
		t.Fatal(l.Standing())
	}
	l.lend(nil)
	if l.restart(); l.Standing().Cards != nil {
		t.Fatal(l.Standing())
	}
}

func TestHoursFollowTheClock(t *testing.T) {
	l := newLab(t)
	l.lend(&pb.Lending{Hours: "19:00-08:00"}, "hours")
	l.awaitWithheld("is not lent now, but only 19:00-08:00")
	l.pass(13 * time.Hour)
	l.awaitWithheld("")
	l.pass(7 * time.Hour)
	l.awaitWithheld("is not lent now, but only 19:00-08:00")
}

func TestDamagedTermsReclaimAndNewerOnesAreRefused(t *testing.T) {
	l := newLab(t)
	l.stop()
	check(t, os.WriteFile(l.termsFile(), []byte("{"), 0o600))
	for range 2 {
		if l.restart(); l.Standing().Withheld != reclaimed {
			t.Fatal(l.Standing())
		}
	}
	l.stop()
	check(t, os.WriteFile(l.termsFile(), []byte(`{"format": 99}`), 0o600))
	if _, err := Open(Config{Dir: l.dir}); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Fatal(err)
	}
}

func TestReclaimHoldsThoughItCannotBeSaved(t *testing.T) {
	l := newLab(t)
	check(t, l.saveTerms())
	check(t, os.Remove(l.termsFile()))
	check(t, os.Mkdir(l.termsFile(), 0o700))
	reply, _, err := call(t.Context(), l.dir,
		&pb.OwnerRequest{Order: &pb.OwnerRequest_Reclaim{Reclaim: &pb.Reclaim{}}}, nil)
	if err != nil || reply.GetWarning() == "" || l.Standing().Withheld != reclaimed {
		t.Fatal(reply, err)
	}
	check(t, os.Remove(l.termsFile()))
	if l.restart(); l.Standing().Withheld != reclaimed {
		t.Fatal(l.Standing())
	}
}

const typing = "has someone at its keyboard"

func TestInterruptsWithholdUntilIdle(t *testing.T) {
	l := newLab(t)
	interrupts := func(keys, usb int) {
		l.write("interrupts",
			fmt.Sprintf("   CPU0 CPU1\n  1:  9  %d  IO-APIC  1-edge  i8042\n 24:  %d  0  PCI-MSI  xhci_hcd\n", keys, usb))
	}
	interrupts(0, 0)
	l.lend(&pb.Lending{Idle: durationpb.New(15 * time.Minute)}, "idle")
	interrupts(0, 50)
	if l.lookAtKeyboard(t.Context()); l.keyboard.used.Load() != 0 {
		t.Fatal("USB traffic counted")
	}
	interrupts(2, 50)
	l.awaitWithheld(typing)
	l.pass(14 * time.Minute)
	if l.review(); l.Standing().Withheld != typing {
		t.Fatal(l.Standing())
	}
	l.pass(time.Minute)
	l.awaitWithheld("")
}

func TestOnlyAPersonsTerminalCounts(t *testing.T) {
	for name, c := range map[string]struct {
		tag         proc.Tag
		controlling bool
		counts      bool
	}{"a person's": {0, true, true}, "a guest's": {proc.NewSupervisorTag().NewRun(), true, false},
		"nobody's": {0, false, false}} {
		t.Run(name, func(t *testing.T) {
			master, terminal, err := pty.Open()
			check(t, err)
			defer master.Close()
			defer terminal.Close()
			seen := terminals{dev: t.TempDir()}
			check(t, os.Mkdir(filepath.Join(seen.dev, "pts"), 0o700))
			check(t, os.Symlink(terminal.Name(), filepath.Join(seen.dev, "pts", "0")))
			check(t, os.Chtimes(terminal.Name(), time.Now().Add(-time.Hour), time.Time{}))
			seen.read()

			reader := exec.CommandContext(t.Context(), "cat")
			reader.Stdin, reader.SysProcAttr = terminal, &syscall.SysProcAttr{Setsid: true, Setctty: c.controlling}
			echo, err := reader.StdoutPipe()
			check(t, err)
			check(t, errors.Join(proc.Wear(c.tag), reader.Start(), proc.Wear(0)))
			t.Cleanup(func() { _ = reader.Wait() })
			_, err = master.WriteString("a\n")
			check(t, err)
			_, err = echo.Read(make([]byte, 2))
			check(t, err)
			if at := seen.read(); time.Since(at) < time.Minute != c.counts {
				t.Errorf("the last input was at %v", at)
			}
		})
	}
}

func TestDesktops(t *testing.T) {
	l := newLab(t)
	l.write("loginctl.list-sessions", "c1 120 gdm seat0 tty1\n 2 1000 ann seat0 tty2\n")
	const greeter, desktop = "Type=wayland\nClass=greeter\nActive=yes\nIdleHint=no\n\n", "Type=x11\nClass=user\n"
	earlier := l.time().Add(-time.Hour)
	for properties, want := range map[string]time.Time{
		desktop + "Active=yes\nIdleHint=no\nIdleSinceHint=0\n":                                     l.time(),
		desktop + fmt.Sprintf("Active=yes\nIdleHint=yes\nIdleSinceHint=%d\n", earlier.UnixMicro()): earlier,
		desktop + "Active=yes\nIdleHint=no\nLockedHint=yes\n":                                      {},
		desktop + "Active=no\nIdleHint=no\n":                                                       {},
		"Type=unspecified\nClass=manager\nActive=yes\nIdleHint=no\n":                               {},
	} {
		l.write("loginctl.show-session", greeter+properties)
		if got := desktopUsed(t.Context(), l.time()); !got.Equal(want) {
			t.Errorf("%q: got %v, want %v", properties, got, want)
		}
	}
}

func TestFloodsLeaveOtherHistoryAlone(t *testing.T) {
	l := newLab(t)
	ended := func(user, name string, i int, state string) Guest {
		l.pass(time.Millisecond)
		return Guest{
			Run: fmt.Sprint(name, i), User: user, Keyspace: user, Name: name, Index: uint32(i), State: state,
			Started: l.time().Add(-time.Second), Ended: l.time(),
		}
	}
	l.Record(ended("ann", "train", 0, "done"))
	const subtasks = 50_000
	for i := range subtasks {
		l.Record(ended("ann", "sweep", i, fmt.Sprint("exited with ", i%100)))
	}
	for i := range 3 * maxStays {
		l.Record(ended("bob", fmt.Sprint("task", i), 0, "done"))
	}
	l.stop()
	for range 2 {
		l.Record(ended("cat", "last", 0, "stopped"))
	}
	l.restart()
	stays := l.history.since(time.Time{})
	if len(stays) > maxStays || stays[0].GetName() != "train" {
		t.Fatal(len(stays), stays[0])
	}
	if sweep := stays[1]; sweep.GetRuns() != subtasks || sweep.Index != nil || len(sweep.GetStates()) > maxStates+1 ||
		sweep.GetTime().AsDuration() != subtasks*time.Second {
		t.Error(sweep)
	}
	if last := stays[len(stays)-1]; last.GetName() != "last" || last.GetRuns() != 1 {
		t.Error(last)
	}
	l.pass(2 * maxGap)
	l.Record(ended("ann", "sweep", subtasks, "done"))
	if recent := l.history.since(l.time().Add(-maxGap)); len(recent) != 1 || recent[0].GetRuns() != 1 {
		t.Error(recent)
	}
}

func BenchmarkRecord(b *testing.B) {
	srv, err := Open(Config{Dir: b.TempDir()})
	if err != nil {
		b.Fatal(err)
	}
	for i := 0; b.Loop(); i++ {
		srv.Record(Guest{Run: fmt.Sprint(i), User: "ann", Name: fmt.Sprint("task", i), State: "done"})
	}
}

func TestABookedReclaimBeginsAndEndsByItself(t *testing.T) {
	l := newLab(t)
	at := func(hours int) *timestamppb.Timestamp {
		return timestamppb.New(l.time().Add(time.Duration(hours) * time.Hour))
	}
	whole, card := &pb.Reclaim{From: at(4), Until: at(6)}, &pb.Reclaim{Gpus: []uint32{1}, From: at(2), Until: at(3)}
	for _, r := range []*pb.Reclaim{whole, card, whole} {
		l.order(&pb.OwnerRequest{Order: &pb.OwnerRequest_Book{Book: r}})
	}
	l.lend(nil)
	l.restart()
	if s := l.Standing(); s.Withheld != "" || !s.BookedFrom.Equal(whole.GetFrom().AsTime()) ||
		!s.NextBooked().Equal(card.GetFrom().AsTime()) {
		t.Fatal(s)
	}
	for _, want := range []string{"[1] ", "[] " + reclaimed, "[] "} {
		l.pass(2 * time.Hour)
		if l.review(); fmt.Sprint(l.Standing().Cards)+" "+l.Standing().Withheld != want {
			t.Fatalf("want %q, have %+v", want, l.Standing())
		}
	}
	if !l.Standing().NextBooked().IsZero() {
		t.Fatal(l.Standing())
	}
}

func TestAnEvictionOutlastsARestartButNotItsTimeOrALend(t *testing.T) {
	l := newLab(t)
	for name, length := range map[string]time.Duration{"a": time.Hour, "b": 3 * time.Hour} {
		l.order(&pb.OwnerRequest{Order: &pb.OwnerRequest_Evict{
			Evict: &pb.Eviction{Keyspace: "k", Name: name, Until: timestamppb.New(l.time().Add(length))},
		}})
	}
	l.pass(2 * time.Hour)
	if l.restart(); !slices.Equal(l.Standing().Evicted, []string{"k.b"}) {
		t.Fatal(l.Standing())
	}
	if l.lend(nil); l.Standing().Evicted != nil {
		t.Fatal(l.Standing())
	}
}
