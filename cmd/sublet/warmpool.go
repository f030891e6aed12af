package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/spf13/pflag"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/services/warmpool"
)

const minPollEvery, maxPollEvery = 100 * time.Millisecond, 10 * time.Minute

// poolFlags say how the warm-pool service hears of jobs.
type poolFlags struct {
	webhook   string
	pollEvery time.Duration
}

func (f *poolFlags) add(set *pflag.FlagSet) {
	set.StringVar(&f.webhook, "webhook", "", "take GitHub's signed workflow_job events at this `ADDR`, such as :8090")
	set.DurationVar(&f.pollEvery, "poll-every", 5*time.Second,
		"ask GitHub for pools' jobs once in this `DURATION`, as far as its limits allow")
}

func (f *poolFlags) check() error {
	if _, _, err := net.SplitHostPort(f.webhook); err != nil && f.webhook != "" {
		return cli.Usage("--webhook: %.80q is no address; write one such as :8090", f.webhook)
	}
	if f.pollEvery < minPollEvery || f.pollEvery > maxPollEvery {
		return cli.Usage("--poll-every: %s is not from 100ms to 10m", f.pollEvery)
	}
	return nil
}

func (s site) warmPool(flags poolFlags) service {
	return s.as(fleet.WarmPool, func(ctx context.Context, id bus.Identity, ready func()) error {
		// Two would each start a runner for the same job, and replace each other's registrations.
		lock, err := home.Lock(string(s.home), "warmpool")
		if errors.Is(err, home.ErrLocked) {
			return fmt.Errorf("a warm-pool service is already running in %s, and a fleet has only one", s.home)
		}
		if err != nil {
			return err
		}
		defer lock.Close()
		return warmpool.Run(ctx, warmpool.Config{
			Identity: id, Webhook: flags.webhook, PollEvery: flags.pollEvery,
			Log: s.log.With("service", "warmpool"), Ready: ready,
		})
	})
}
