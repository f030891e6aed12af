package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/busserver"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/leader"
	agent "github.com/sublet/sublet/services/member-agent"
	"github.com/sublet/sublet/services/priority"
	"github.com/sublet/sublet/services/registrar"
)

// keysWithin lets a service be started at the same moment as its bus.
const keysWithin = 3 * time.Second

// service runs until ctx ends, and calls ready once it is of use.
type service func(ctx context.Context, ready func()) error

// site is where this process runs services.
type site struct {
	home   home.Home
	log    *slog.Logger
	health *health
}

func newSite(dir string, log *slog.Logger) (site, error) {
	if err := agent.TagAsOwn(); err != nil {
		log.Warn("members on this machine will take this process's load for their owner's", "error", err)
	}
	h, err := home.At(dir)
	return site{h, log, &health{mux: http.NewServeMux(), tokenFile: h.Auth(metricsTokenFile)}}, err
}

// bus also runs the registrar, or on a server that has joined, its standby.
func (s site) bus(change *pb.ServerRecord) service {
	return func(ctx context.Context, ready func()) error {
		return busserver.Run(ctx, busserver.Config{
			Home: s.home, Change: change, Log: s.log.With("service", "bus"),
			Started: func() { s.health.alive.Store(true) }, Ready: ready,
			Registrar: func(ctx context.Context, authority *auth.Authority, answers func()) error {
				return registrar.Run(ctx, registrar.Config{
					Home: s.home, Authority: authority, Log: s.log.With("service", "registrar"), Ready: answers,
				})
			},
			Standby: func(ctx context.Context) error {
				return registrar.StandBy(ctx, s.home, s.log.With("service", "registrar"))
			},
		})
	}
}

// as runs a service under the identity that it enrolled with, or one made from the home's keys.
func (s site) as(name string, run func(ctx context.Context, id bus.Identity, ready func()) error) service {
	return func(ctx context.Context, ready func()) error {
		for deadline := time.Now().Add(keysWithin); ; {
			id, err := auth.Issue(s.home, name)
			switch {
			case err == nil:
				id.Probe = s.health.follow
				return run(ctx, id, sync.OnceFunc(ready))
			case errors.Is(err, auth.ErrNotEnrolled) && fleet.CheckIdentityName(name) == nil:
				return fmt.Errorf("%s has %w in %s; use `sublet join TOKEN`, with a token from an admin's `sublet invite member`",
					name, err, s.home)
			case errors.Is(err, auth.ErrNotEnrolled):
				return fmt.Errorf("%s has joined a fleet whose %s service runs elsewhere; set %s to the fleet's own home",
					s.home, name, home.Env)
			case !errors.Is(err, auth.ErrNoFleet):
				return err
			case time.Now().After(deadline) || !bus.Pause(ctx, 20*time.Millisecond):
				return fmt.Errorf("%w in %s; start one with `sublet up` or `sublet serve bus`, "+
					"or enter one with `sublet join TOKEN`", err, s.home)
			}
		}
	}
}

func (s site) leader(name string) service {
	return s.as(fleet.Leader, func(ctx context.Context, id bus.Identity, ready func()) error {
		key, err := auth.SecretsKey(s.home)
		if err != nil {
			return err
		}
		return leader.Run(ctx, leader.Config{
			Identity: id, Name: name, Release: release(), SecretsKey: key, Log: s.log.With("service", "leader"), Ready: ready,
		})
	})
}

func (s site) priority() service {
	return s.as(fleet.Priority, func(ctx context.Context, id bus.Identity, ready func()) error {
		return priority.Run(ctx, priority.Config{Identity: id, Log: s.log.With("service", "priority"), Ready: ready})
	})
}

// agent fills in what every member's configuration has in common.
func (s site) agent(name string, cfg agent.Config) service {
	return s.as(name, func(ctx context.Context, id bus.Identity, ready func()) error {
		cfg.Identity, cfg.Dir, cfg.Release, cfg.SupervisorCommand = id, s.home.Member(name), release(), supervisorArgs()
		cfg.Log, cfg.Ready, cfg.Private, cfg.Enrolled = s.log.With("member", name), ready, s.home.Private(), s.enrolled(name)
		if cfg.Enrolled {
			return s.untilLeft(ctx, name, func(ctx context.Context) error { return agent.Run(ctx, cfg) })
		}
		return agent.Run(ctx, cfg)
	})
}

func (s site) enrolled(member string) bool {
	_, err := os.Stat(auth.File(s.home, pb.Role_ROLE_MEMBER, member))
	return !errors.Is(err, fs.ErrNotExist)
}

// untilLeft ends an agent once `sublet leave` has removed its credentials, which needs no bus.
func (s site) untilLeft(parent context.Context, member string, run func(context.Context) error) error {
	const lookEvery = 500 * time.Millisecond
	ctx, expel := context.WithCancelCause(parent)
	defer expel(nil)
	go func() {
		for bus.Pause(ctx, lookEvery) {
			if !s.enrolled(member) {
				expel(agent.ErrExpelled)
			}
		}
	}()
	err := run(ctx)
	if !errors.Is(err, agent.ErrExpelled) {
		return err
	}
	// A member that leaves is revoked a moment before its credentials go.
	if bus.Pause(ctx, 2*lookEvery); s.enrolled(member) {
		return fmt.Errorf("%w\nits guests have been stopped; `sublet leave --purge` cleans up", err)
	}
	s.log.Info("this member has left the fleet", "member", member)
	return nil
}

func supervisorArgs() []string {
	self, err := os.Executable()
	if err != nil {
		self = os.Args[0]
	}
	return []string{self, "keeper"}
}

// hostName is this machine's name, in a form that a member may have.
func hostName() string {
	name, _ := os.Hostname() // The check below covers an empty one.
	if name, _, _ = strings.Cut(name, "."); fleet.CheckIdentityName(name) != nil {
		return "localhost"
	}
	return name
}

func defaultLeaderName() string { return fmt.Sprintf("%.50s-%d", hostName(), os.Getpid()) }
