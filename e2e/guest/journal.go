//go:build linux

package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/e2e/chaos/journal"
)

var journalUntil = flag.Int("journal", 0,
	"add a record to a hash-chained journal at each tick, and exit once it has this many")

func keepJournal() error {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	// Its keeper may be killed, and its output then has no reader.
	signal.Ignore(syscall.SIGPIPE)
	work := os.Getenv("SUBLET_HOST_DIR")
	attempt, errAttempt := strconv.ParseUint(os.Getenv("SUBLET_ATTEMPT"), 10, 32)
	notes, errNotes := os.OpenFile(*witnessPath, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
	lock, errLock := unix.Open(".", unix.O_RDONLY, 0)
	if err := errors.Join(errAttempt, errNotes, errLock); err != nil {
		return err
	}
	note := func(what string, head journal.Head) {
		_, _ = fmt.Fprintln(notes, journal.Note{
			What: what, Name: os.Getenv("SUBLET_NAME"), Member: os.Getenv("SUBLET_MEMBER"),
			Directory: filepath.Base(filepath.Dir(work)),
			Attempt:   uint32(attempt), Head: head, At: time.Now(),
		})
	}
	if unix.Flock(lock, unix.LOCK_EX|unix.LOCK_NB) != nil {
		note(journal.Crowded, journal.Empty)
	}
	j, err := journal.Open(".")
	if err != nil {
		note(journal.Broken, journal.Empty)
		return err
	}
	note(journal.Began, j.Head)
	fmt.Println("resuming after record", j.Count)
	for ticks, stopping := time.Tick(*tick), false; j.Count < *journalUntil && !stopping; {
		select {
		case <-stop:
			stopping = true
		case <-ticks:
		}
		// A process that has been moved must find the very files that it left.
		if found, err := journal.Open("."); err != nil || found.Head != j.Head {
			note(journal.Broken, j.Head)
		}
		if err := j.Append(func(head journal.Head) { note(journal.Saving, head) }); err == nil {
			note(journal.Saved, j.Head)
		} else if !errors.Is(err, syscall.ENOSPC) {
			return err
		}
	}
	return nil
}
