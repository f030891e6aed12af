//go:build linux

package agent

import (
	"context"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// TestMain lets the test binary stand in as the keeper's command.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "keeper" {
		if Keep(os.Args[2], slog.Default()) != nil {
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

func TestOlderAssignmentIsRefusedAcrossRestarts(t *testing.T) {
	b := bustest.Start(t)
	leader := b.Connect(fleet.Leader).Conn()
	beats, err := leader.SubscribeSync(bus.Beat("m1"))
	b.Must(err)
	id, err := auth.Issue(b.Home, "m1")
	b.Must(err)
	self, err := os.Executable()
	b.Must(err)

	// applied runs an agent, answers up to this many beats with one assignment, and returns the mark that it then has.
	applied := func(beatsAtMost int, mark *pb.Mark, adopted string) *pb.Mark {
		ctx, stop := context.WithCancel(t.Context())
		ended := make(chan error)
		go func() {
			ended <- Run(ctx, Config{
				Identity: id, Dir: b.Home.Member("m1"), CPUs: []int{0}, KeeperCommand: []string{self, "keeper"}, Log: slog.New(slog.DiscardHandler), Ready: func() {},
			})
		}()
		defer func() { stop(); b.Must(<-ended) }()
		for answered := 0; ; {
			msg, err := beats.NextMsg(time.Minute)
			b.Must(err)
			beat := &pb.Beat{}
			if b.Must(bus.Decode(msg.Data, beat)); beat.GetNumber() == 1 {
				answered = 1
			} else if answered == 0 {
				continue // The last run's.
			}
			if answered++; beat.GetApplied() != nil || answered > beatsAtMost {
				return beat.GetApplied()
			}
			b.Must(bus.Answer(leader, msg.Reply, &pb.BeatReply{Mark: mark, Assignment: &pb.Assignment{Mark: mark, Adopted: adopted}}, nil))
		}
	}
	if applied(60, &pb.Mark{Incarnation: "x", Epoch: 2, Version: 5}, "") == nil {
		t.Fatal("a first assignment was refused")
	}
	if mark := applied(5, &pb.Mark{Incarnation: "x", Epoch: 1, Version: 9}, ""); mark != nil {
		t.Errorf("a deposed leader's %v was applied", mark)
	}
	if applied(5, &pb.Mark{Incarnation: "y", Epoch: 1, Version: 1}, "") != nil {
		t.Error("a new incarnation was obeyed before it knew what runs here")
	}
	if applied(60, &pb.Mark{Incarnation: "y", Epoch: 1, Version: 1}, "x") == nil {
		t.Error("a new incarnation was refused")
	}
}
