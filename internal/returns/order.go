// Package returns brings the output and files of tasks back to a user's machine while nobody is attached to them.
//
// A command leaves an Order in the home, and starts the one background process that serves all of them. That process
// ends with the last order. Orders outlast it, so after a restart any command that calls Wake has them carried on.
package returns

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
)

// Argument is the one with which the program must call Serve.
const Argument = "returns"

// Order says where one task's things go.
type Order struct {
	Keyspace, Name string
	Serial         uint64
	// Dir is the absolute path that it was shipped from.
	Dir string
	// Apart has each subtask's files go to sublet-out/NAME/INDEX, and not into Dir itself.
	Apart bool
	Logs  Logs

	// A held task is sent its last files, and released, when the files of those in After are back and the process
	// Submitter has gone. Folder is shipped even if git ignores it.
	After     []string
	Submitter int
	Folder    string

	// Back lists the subtasks whose output and files have arrived.
	Back fleet.Ranges
	// Written says, by subtask and then by run, how much of the other subtasks' output is in their files.
	Written map[uint32]map[string]uint64
	// Trouble is why it cannot be carried out at present.
	Trouble string
}

// Spool is the directory of a home that holds its orders.
type Spool struct {
	home home.Home
	dir  string
}

// Open returns that of $SUBLET_HOME.
func Open() (Spool, error) {
	h, err := home.At("")
	return Spool{h, filepath.Join(string(h), "returns")}, err
}

const orderSuffix = ".json"

func (s Spool) file(keyspace, name string) string {
	return filepath.Join(s.dir, keyspace+"."+name+orderSuffix)
}

func (s Spool) files() (paths []string) {
	entries, _ := os.ReadDir(s.dir) // Then there are none.
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), orderSuffix) && !strings.HasPrefix(entry.Name(), ".") {
			paths = append(paths, filepath.Join(s.dir, entry.Name()))
		}
	}
	return paths
}

func read(path string) *Order {
	order := &Order{}
	if data, err := os.ReadFile(path); err != nil || json.Unmarshal(data, order) != nil {
		return nil
	}
	return order
}

func (s Spool) save(order *Order) error {
	data, err := json.Marshal(order)
	if err != nil {
		return err
	}
	return home.WriteFile(s.file(order.Keyspace, order.Name), data)
}

// Get returns nil unless something of a task has yet to come back.
func (s Spool) Get(keyspace, name string) *Order { return read(s.file(keyspace, name)) }

// All returns the orders that are open.
func (s Spool) All() (orders []*Order) {
	for _, path := range s.files() {
		if order := read(path); order != nil {
			orders = append(orders, order)
		}
	}
	return orders
}

// Add leaves an order for a task that has been submitted.
func (s Spool) Add(ctx context.Context, c *client.Client, order Order) error {
	task, err := c.Progress(ctx, order.Name)
	if err != nil {
		return err
	}
	order.Keyspace, order.Serial = task.GetKeyspace(), task.GetSummary().GetSerial()
	if err := cmp.Or(os.MkdirAll(s.dir, 0o700), order.Logs.emptyShared()); err != nil {
		return err
	}
	return cmp.Or(s.save(&order), s.Wake())
}

// Drop gives up on an order. The task keeps its output and files.
func (s Spool) Drop(order *Order) error { return os.Remove(s.file(order.Keyspace, order.Name)) }

// Wake starts the background process, if there are orders and it is not running.
func (s Spool) Wake() error {
	if len(s.files()) == 0 {
		return nil
	}
	lock, err := home.Lock(s.dir, Argument)
	if errors.Is(err, home.ErrLocked) {
		return nil
	}
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err = cmp.Or(lock.Close(), err); err != nil {
		return err
	}
	cmd := exec.CommandContext(context.Background(), self, Argument)
	cmd.Args[0], cmd.Dir, cmd.Env = "sublet", "/", append(os.Environ(), home.Env+"="+string(s.home))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("cannot start the process that brings files back: %w", err)
	}
	return cmd.Process.Release()
}

// Await waits until all of a task has come back, if it has an order. It fails if that meets with trouble.
func (s Spool) Await(ctx context.Context, keyspace, name string) error {
	for order := s.Get(keyspace, name); order != nil; order = s.Get(keyspace, name) {
		if order.Trouble != "" {
			return errors.New(order.Trouble)
		}
		if err := s.Wake(); err != nil || !pause(ctx, lookEvery) {
			return cmp.Or(err, ctx.Err())
		}
	}
	return nil
}

func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
