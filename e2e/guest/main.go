//go:build linux

// Guest is a program for tests and benchmarks to run on a fleet. It counts, saves its count when asked
// to stop, and writes what it sees to a witness file outside its directory.
package main

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	stateFile   = "state"
	payloadFile = "payload"
	block       = 1 << 20
)

var (
	witnessPath = flag.String("witness", "", "append what happens to this file")
	lockPath    = flag.String("lock", "", "report an overlap if another copy holds this lock")
	gatePath    = flag.String("gate", "", "once asked to stop, wait while this file exists")
	payloadMiB  = flag.Int("payload", 0, "MiB of data to make at the first start")
	verify      = flag.Bool("verify", false, "check the payload at every later start")
	dirtyMiB    = flag.Float64("dirty", 0, "MiB in the middle of the payload to overwrite while stopping")
	saveEvery   = flag.Uint64("save-every", 0, "also save after this many ticks")
	tick        = flag.Duration("tick", 10*time.Millisecond, "time between ticks")
	holdMiB     = flag.Int("hold", 0, "MiB of memory to fill")
	spinOn      = flag.Int("spin", -2, "do nothing but keep this core busy for two minutes; -1 is any")
)

func main() {
	flag.Parse()
	if *journalUntil > 0 {
		if err := keepJournal(); err != nil {
			log.Fatal(err)
		}
		return
	}
	run := count
	if *spinOn >= -1 {
		run = spin
	}
	if *echoAt != "" {
		run = echo
	}
	held := bytes.Repeat([]byte{1}, *holdMiB*block)
	err := takeCards()
	if err == nil {
		err = run()
	}
	if err != nil {
		witness("broken", 0, now())
		log.Fatal(err)
	}
	runtime.KeepAlive(held)
}

func spin() error {
	runtime.LockOSThread()
	if *spinOn >= 0 {
		var set unix.CPUSet
		set.Set(*spinOn)
		if err := unix.SchedSetaffinity(0, &set); err != nil {
			return err
		}
	}
	witness("spinning", 0, now())
	for began := time.Now(); time.Since(began) < 2*time.Minute; {
		continue
	}
	return nil
}

// now reads a clock that every process on the machine shares.
func now() int64 {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts)
	return ts.Nano()
}

func witness(what string, n uint64, at int64) {
	line := fmt.Sprintln(what, os.Getenv("SUBLET_NAME"), os.Getenv("SUBLET_MEMBER"), os.Getenv("SUBLET_ATTEMPT"),
		os.Getpid(), n, at)
	fmt.Print(line)
	if f, err := os.OpenFile(*witnessPath, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666); err == nil {
		_, _ = f.WriteString(line)
		_ = f.Close()
	}
}

func count() error {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	if *lockPath != "" {
		fd, err := unix.Open(*lockPath, unix.O_CREAT|unix.O_RDWR, 0o666)
		if err != nil {
			return err
		}
		if unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) != nil {
			witness("overlap", 0, now())
		}
	}
	n, err := load()
	if err != nil {
		return err
	}
	last := now()
	witness("started", n, last)
	for ticks := time.Tick(*tick); ; {
		select {
		case <-stop:
			return leave(n, last)
		case <-ticks:
			awaitCards()
			if n, last = n+1, now(); *saveEvery > 0 && n%*saveEvery == 0 {
				if err := save(n); err != nil {
					return err
				}
			}
		}
	}
}

func leave(n uint64, lastTick int64) error {
	witness("stopping", n, lastTick)
	for unix.Access(*gatePath, unix.F_OK) == nil {
		time.Sleep(10 * time.Millisecond)
	}
	if err := errors.Join(dirty(), save(n)); err != nil {
		return err
	}
	witness("saved", n, now())
	return nil
}

func seal(n uint64) string { return fmt.Sprintf("%d %x\n", n, sha256.Sum256(fmt.Append(nil, n))) }

func save(n uint64) error {
	awaitCards()
	return errors.Join(os.WriteFile(stateFile+".new", []byte(seal(n)), 0o600), os.Rename(stateFile+".new", stateFile))
}

func load() (n uint64, err error) {
	saved, err := os.ReadFile(stateFile)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, errors.Join(makePayload(), save(0))
	}
	if _, errScan := fmt.Sscan(string(saved), &n); errors.Join(err, errScan) != nil || string(saved) != seal(n) {
		return 0, fmt.Errorf("the state is damaged: %q", saved)
	}
	if *verify {
		return n, checkPayload()
	}
	return n, nil
}

// eachBlock gives the payload's content, which is the same every time and never repeats itself.
func eachBlock(each func(offset int64, data []byte) error) error {
	source, data := rand.NewChaCha8([32]byte{}), make([]byte, block)
	for i := range int64(*payloadMiB) {
		_, _ = source.Read(data)
		if err := each(i*block, data); err != nil {
			return err
		}
	}
	return nil
}

func makePayload() error {
	f, err := os.Create(payloadFile)
	if err != nil {
		return err
	}
	err = eachBlock(func(_ int64, data []byte) error { _, err := f.Write(data); return err })
	return errors.Join(err, f.Sync(), f.Close())
}

func checkPayload() error {
	have, err := os.ReadFile(payloadFile)
	if err != nil || len(have) != *payloadMiB*block {
		return fmt.Errorf("the payload has %d bytes: %w", len(have), err)
	}
	return eachBlock(func(offset int64, data []byte) error {
		if string(have[offset:offset+block]) != string(data) {
			return fmt.Errorf("the payload differs after byte %d", offset)
		}
		return nil
	})
}

func dirty() error {
	if *dirtyMiB == 0 {
		return nil
	}
	f, err := os.OpenFile(payloadFile, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	data := make([]byte, int(*dirtyMiB*block))
	_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, now()))).Read(data)
	_, err = f.WriteAt(data, int64(*payloadMiB)*block/3)
	return errors.Join(err, f.Close())
}
