package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/internal/cli"
	agent "github.com/sublet/sublet/services/member-agent"
)

const (
	resultPrefix   = "result "
	checkpointFile = "checkpoint"
	stepsPerLook   = 1000
)

// chain is a computation in which every step depends on the last, so a step lost or repeated changes the result.
type chain struct {
	Step uint64
	Hash [sha256.Size]byte
}

func (c *chain) advance(steps uint64) {
	for range steps {
		c.Step, c.Hash = c.Step+1, sha256.Sum256(c.Hash[:])
	}
}

// stepsIn measures how many steps this machine takes in d.
func stepsIn(d time.Duration) uint64 {
	const trial = 100 * time.Millisecond
	var c chain
	for began := time.Now(); time.Since(began) < trial; {
		c.advance(stepsPerLook)
	}
	return c.Step * uint64(d/trial)
}

func demoGuestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "guest STEPS", Short: "The demo's guest: it saves on SIGTERM and resumes from its directory", Hidden: true,
		Args: cli.Takes,
	}
	stay := cmd.Flags().Bool("stay", false, "keep running after the result, as a program should")
	forgets := cmd.Flags().Bool("no-checkpoint", false, "save nothing, so that only a live move keeps its progress")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		steps, err := strconv.ParseUint(args[0], 10, 56)
		if err != nil || steps == 0 {
			return cli.Usage("%q is not a number of steps", args[0])
		}
		if err := compute(cmd, steps, !*forgets); err != nil || !*stay {
			return err
		}
		<-cmd.Context().Done()
		return nil
	}
	return cmd
}

func compute(cmd *cobra.Command, steps uint64, saves bool) error {
	var c chain
	saved, err := os.ReadFile(checkpointFile)
	if err == nil {
		_, err = binary.Decode(saved, binary.LittleEndian, &c)
		say(cmd, "resumed at step %d", c.Step)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("reading the checkpoint: %w", err)
	}
	for c.Step < steps {
		if cmd.Context().Err() != nil {
			if !saves {
				return nil
			}
			if saved, err = binary.Append(nil, binary.LittleEndian, c); err != nil {
				return err
			}
			say(cmd, "asked to stop; saving at step %d", c.Step)
			return os.WriteFile(checkpointFile, saved, 0o600)
		}
		tenths := c.Step * 10 / steps
		if c.advance(min(stepsPerLook, steps-c.Step)); c.Step*10/steps > tenths {
			say(cmd, "%d%% of %d hashes", c.Step*10/steps*10, steps)
		}
	}
	say(cmd, "%s%x", resultPrefix, c.Hash)
	return nil
}

func demoOwnerCommand() *cobra.Command {
	var lasts time.Duration
	cmd := &cobra.Command{
		Use: "owner CORE", Short: "The demo's owner: it keeps one core busy, until its input ends or for a while",
		Hidden: true, Args: cli.Takes,
		RunE: func(cmd *cobra.Command, args []string) error {
			cpu, err := strconv.ParseUint(args[0], 10, 10)
			if err != nil {
				return cli.Usage("%q is not the number of a core", args[0])
			}
			ctx, cancel := context.WithCancel(cmd.Context())
			defer cancel()
			go func() {
				if lasts > 0 {
					time.AfterFunc(lasts, cancel)
					return
				}
				_, _ = io.Copy(io.Discard, cmd.InOrStdin()) // Any end of the input will do.
				cancel()
			}()
			if err := agent.ActAsOwner(int(cpu)); err != nil {
				return err
			}
			for c := (chain{}); ctx.Err() == nil; {
				c.advance(stepsPerLook)
			}
			return nil
		},
	}
	cmd.Flags().DurationVar(&lasts, "for", 0, "stop after this long")
	return cmd
}
