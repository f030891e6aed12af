package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/leader"
	agent "github.com/sublet/sublet/services/member-agent"
	collector "github.com/sublet/sublet/services/metrics-collector"
)

// keysWithin lets a service be started at the same moment as its bus.
const keysWithin = 3 * time.Second

// service runs until ctx ends, and calls ready once it is of use.
type service func(ctx context.Context, ready func()) error

// site is where this process runs services.
type site struct {
	home home.Home
	log  *slog.Logger
}

func newSite(dir string, log *slog.Logger) (site, error) {
	if err := agent.TagAsOwn(); err != nil {
		log.Warn("members on this machine will take this process's load for their owner's", "error", err)
	}
	h, err := home.At(dir)
	return site{h, log}, err
}

func (s site) bus(listen string) service {
	return func(ctx context.Context, ready func()) error {
		return busserver.Run(ctx, busserver.Config{Home: s.home, Listen: listen, Log: s.log.With("service", "bus"), Ready: ready})
	}
}

// as runs a service under an identity made from the home's keys.
func (s site) as(name string, run func(ctx context.Context, id bus.Identity, ready func()) error) service {
	return func(ctx context.Context, ready func()) error {
		for deadline := time.Now().Add(keysWithin); ; {
			id, err := auth.Issue(s.home, name)
			switch {
			case err == nil:
				return run(ctx, id, sync.OnceFunc(ready))
			case !errors.Is(err, auth.ErrNoFleet):
				return err
			case time.Now().After(deadline) || !bus.Pause(ctx, 20*time.Millisecond):
				return fmt.Errorf("%w in %s; start one with `sublet up`, or its bus alone with `sublet serve bus`", err, s.home)
			}
		}
	}
}

func (s site) leader(name string) service {
	return s.as(fleet.Leader, func(ctx context.Context, id bus.Identity, ready func()) error {
		return leader.Run(ctx, leader.Config{Identity: id, Name: name, Log: s.log.With("service", "leader"), Ready: ready})
	})
}

func (s site) metrics() service {
	return s.as(fleet.Metrics, func(ctx context.Context, id bus.Identity, ready func()) error {
		// Each collector has its own index of the stored files, so two would lose each other's.
		lock, err := home.Lock(string(s.home), "metrics")
		if errors.Is(err, home.ErrLocked) {
			return fmt.Errorf("a metrics service is already running in %s, and a fleet has only one", s.home)
		}
		if err != nil {
			return err
		}
		defer lock.Close()
		return collector.Run(ctx, collector.Config{Identity: id, Log: s.log.With("service", "metrics"), Ready: ready})
	})
}

// agent fills in what every member's configuration has in common.
func (s site) agent(name string, cfg agent.Config) service {
	return s.as(name, func(ctx context.Context, id bus.Identity, ready func()) error {
		self, err := os.Executable()
		if err != nil {
			return err
		}
		cfg.Identity, cfg.Dir, cfg.Release, cfg.KeeperCommand = id, s.home.Member(name), release(), []string{self, "keeper"}
		cfg.Log, cfg.Ready = s.log.With("member", name), ready
		return agent.Run(ctx, cfg)
	})
}

// hostName is this machine's name, in a form that a member may have.
func hostName() string {
	name, _ := os.Hostname() // The check below covers an empty one.
	if name, _, _ = strings.Cut(name, "."); fleet.CheckMemberName(name) != nil {
		return "localhost"
	}
	return name
}

func defaultLeaderName() string { return fmt.Sprintf("%.50s-%d", hostName(), os.Getpid()) }
