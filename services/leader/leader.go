// Package leader elects one decider for the fleet, and does the I/O around package control.
//
// Any number may run. One is active; the rest follow the document, and take over after a second of its silence.
// Timing only chooses when that happens. What keeps two from both deciding is that every commit
// is a compare-and-set on the document's head.
package leader

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/seal"
	"github.com/sublet/sublet/internal/wake"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Config is how to run a leader.
type Config struct {
	Identity bus.Identity
	// Name tells this leader from its standbys.
	Name string
	// Release is this build's version.
	Release    string
	SecretsKey seal.Key
	Log        *slog.Logger
	// Ready is called once it is leading or standing by.
	Ready func()
}

const (
	announceEvery = 200 * time.Millisecond
	// Silence is counted in ticks that the standby has itself seen, so one that wakes from a stall deposes nobody.
	standbyTick = 50 * time.Millisecond
	silentTicks = 20
	// After likelyTicks a standby indexes the document, which in a large fleet takes much of the remaining silence.
	likelyTicks  = 7
	afterFailure = 100 * time.Millisecond
	// complainEvery spaces out a failure that lasts, as while a server waits for its peers.
	complainEvery = 30 * time.Second
)

type candidate struct {
	Config
	nc    *nats.Conn
	store *store
	heard chan *pb.Announcement
	// likely is raised when a takeover is.
	likely wake.Signal
}

// Run leads or stands by until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	nc, err := bus.ConnectService(cfg.Identity, cfg.Log)
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	c := &candidate{Config: cfg, nc: nc, store: &store{js: js}, heard: make(chan *pb.Announcement, 16), likely: wake.New()}
	if _, err := nc.Subscribe(bus.Announce, c.hear); err != nil {
		return err
	}
	var complaint string
	var complainedAt time.Time
	var followers sync.WaitGroup
	defer followers.Wait()
	for ctx.Err() == nil {
		following, stopFollowing := context.WithCancel(ctx)
		followers.Go(func() { c.store.replica.follow(following, js, c.likely) })
		err := c.standBy(ctx)
		if stopFollowing(); err == nil {
			err = c.lead(ctx)
		}
		switch {
		case errors.Is(err, errNewerFormat):
			return err
		case ctx.Err() != nil:
		case errors.Is(err, errDeposed):
			cfg.Log.Info("another leader has taken over; standing by")
		default:
			if nc.IsConnected() && (err.Error() != complaint || time.Since(complainedAt) > complainEvery) {
				complaint, complainedAt = err.Error(), time.Now()
				cfg.Log.Warn("cannot lead; trying again", "error", err)
			}
			bus.Pause(ctx, afterFailure)
		}
	}
	return nil
}

func (c *candidate) hear(msg *nats.Msg) {
	announcement := &pb.Announcement{}
	if bus.Decode(msg.Data, announcement) == nil {
		select {
		case c.heard <- announcement:
		default:
		}
	}
}

// standBy returns once the head that the store holds is ours to claim.
func (c *candidate) standBy(ctx context.Context) error {
	if err := c.store.readHead(ctx); err != nil {
		return err
	}
	for !c.store.vacant() {
		c.Ready()
		epoch, err := c.awaitSilence(ctx, c.store.head.GetEpoch())
		if err != nil {
			return err
		}
		if err := c.readHeadInSilence(ctx); err != nil {
			return err
		}
		// A later epoch means that another standby was quicker, and deserves its own second. So does a leader that was heard
		// during the read: a bus that is behind delays both alike, and a takeover would only add to its load.
		if c.store.head.GetEpoch() <= epoch && len(c.heard) == 0 {
			break
		}
	}
	return nil
}

// readHeadInSilence outlasts the servers' election, so that a leader which has died with its server is not waited for
// a second time. It gives up with the connection, since a leader cannot be heard without one.
func (c *candidate) readHeadInSilence(ctx context.Context) error {
	ctx, cancel := whileConnected(ctx, c.nc, complainEvery)
	defer cancel()
	for {
		err := c.store.readHead(ctx)
		if err == nil || errors.Is(err, errNewerFormat) || !bus.Pause(ctx, afterFailure) {
			return err
		}
	}
}

// awaitSilence returns the newest epoch that was heard before the silence.
func (c *candidate) awaitSilence(ctx context.Context, epoch uint64) (uint64, error) {
	ticker := time.NewTicker(standbyTick)
	defer ticker.Stop()
	for silent := 0; silent < silentTicks; {
		select {
		case <-ctx.Done():
			return 0, ctx.Err()
		case <-ticker.C:
			if silent++; !c.nc.IsConnected() {
				silent = 0
			} else if silent == likelyTicks {
				c.likely.Raise()
			}
		case heard := <-c.heard:
			if heard.GetEpoch() < epoch {
				continue
			}
			if epoch, silent = heard.GetEpoch(), 0; heard.GetResigned() {
				return epoch, nil
			}
		}
	}
	return epoch, nil
}

// lead commits the next epoch, then loads the document, then decides.
// In any other order it could miss its predecessor's last commit.
func (c *candidate) lead(ctx context.Context) error {
	if err := c.store.claim(ctx, c.Name); err != nil {
		return fmt.Errorf("claiming the next epoch: %w", err)
	}
	epoch := c.store.head.GetEpoch()
	c.Log.Info("leading", "name", c.Name, "epoch", epoch)
	err := runTerm(ctx, c, epoch)
	if errors.Is(err, errShutDown) && c.store.resign(ctx) == nil {
		c.announce(&pb.Announcement{Leader: c.Name, Epoch: epoch, Resigned: true})
		_ = c.nc.FlushTimeout(time.Second) // At worst a standby waits out its second.
	}
	return err
}

func (c *candidate) announce(announcement *pb.Announcement) {
	_ = bus.Publish(c.nc, bus.Announce, announcement) // It fails only without a bus, when nobody could hear it.
}
