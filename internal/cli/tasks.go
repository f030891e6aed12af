package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func waitCommand() *cobra.Command {
	cmd := workCommand("wait NAME…", "Wait for tasks to end, and exit with the code of the first that failed", func(ctx context.Context, s *session) error {
		// A misspelt name shows at once, not after the hours that the one before it takes.
		for _, name := range s.args {
			if bare, _, ok := strings.Cut(name, "/"); ok {
				return Usage("wait is for a whole task; name %.63s", bare)
			}
			if _, err := s.Progress(ctx, name); err != nil {
				return err
			}
		}
		var tasks []*pb.WorkView
		var code exitCode
		for _, name := range s.args {
			task, err := s.Watch(ctx, name, client.WatchOptions{Until: s.noticeHold()})
			if err != nil {
				return err
			}
			tasks, code = append(tasks, task), cmp.Or(code, exitOf(task))
		}
		return failing(code, s.result(jsonList(tasks), func(out *page) {
			for _, task := range tasks {
				out.line("%s", strings.TrimSuffix(task.GetName()+": "+task.GetSummary().GetWords()+": "+task.GetSummary().GetError().GetText(), ": "))
			}
		}), s.printer)
	})
	return cmd
}

// noticeHold says when a task that is being waited for is itself waiting for its user.
func (s *session) noticeHold() func(*pb.WorkView) bool {
	var last string
	return func(task *pb.WorkView) bool {
		if state := task.GetState(); state != last && (state == fleet.Word(fleet.Paused) || state == fleet.Word(fleet.Awaiting)) {
			s.remark("%s is %s; `sublet why %s` says what it needs", task.GetName(), state, task.GetName())
		}
		last = task.GetState()
		return false
	}
}

type taskRequest func(*client.Client, context.Context, string) (*pb.WriteReply, error)

func requestCommand(verb, short string, request taskRequest, passing ...pb.TaskState) *cobra.Command {
	var detach bool
	cmd := workCommand(verb+" NAME…", short, func(ctx context.Context, s *session) error {
		return s.requestEach(ctx, request, detach, passing...)
	})
	if len(passing) > 0 {
		cmd.Flags().BoolVar(&detach, "detach", false, "do not wait for its subtasks to stop")
	}
	return cmd
}

// requestEach waits for as long as each task is in one of the passing states.
func (s *session) requestEach(ctx context.Context, request taskRequest, detach bool, passing ...pb.TaskState) error {
	all := &pb.WriteReply{}
	var refused error
	for _, name := range s.args {
		reply, err := request(s.Client, ctx, name)
		all.Effects, refused = append(all.Effects, reply.GetEffects()...), errors.Join(refused, err)
	}
	for _, effect := range all.GetEffects() {
		if detach || effect.GetNote() != "" {
			continue
		}
		task, err := s.Watch(ctx, effect.GetName(), client.WatchOptions{Until: func(task *pb.WorkView) bool {
			return !slices.ContainsFunc(passing, func(state pb.TaskState) bool { return fleet.Word(state) == task.GetState() })
		}})
		if err != nil {
			return err
		}
		effect.Result = task.GetSummary().GetWords()
	}
	if len(all.GetEffects()) == 0 {
		return refused
	}
	return errors.Join(s.effects(all, nil), refused)
}

func taskCommands() []*cobra.Command {
	return []*cobra.Command{
		requestCommand("cancel", "Stop tasks; the files that they have made are kept", (*client.Client).Cancel, fleet.Cancelling, fleet.Reverting),
		requestCommand("pause", "Have tasks save and stop, and free their room", (*client.Client).Pause, fleet.Pausing),
		requestCommand("resume", "Have paused tasks carry on", (*client.Client).Resume),
		retryCommand(),
		modifyCommand(),
	}
}

func optional[T any](parse func(string) (T, error)) func(string) (*T, error) {
	return func(text string) (*T, error) {
		value, err := parse(text)
		return &value, err
	}
}

func modifyCommand() *cobra.Command {
	change := &pb.Modification{}
	cmd := workCommand("modify NAME", "Change a task that is pending, running or paused", func(ctx context.Context, s *session) error {
		return s.effects(s.Modify(ctx, s.args[0], change))
	})
	cmd.Long = cmd.Short + ".\n\nA running subtask sees a new SUBLET_SLOTS or meta when it next starts. One that has no room to grow where it is saves, stops and waits for room."
	modificationFlags(cmd.Flags(), change)
	return cmd
}

func modificationFlags(set *pflag.FlagSet, change *pb.Modification) {
	parsed(set, &change.CpuMillis, "cpu", optional(spec.Cores), "the `CORES` that each subtask books")
	parsed(set, &change.CpuMillis, "slots", optional(spec.Cores), "the same as --cpu, in `CORES`")
	parsed(set, &change.MemoryBytes, "memory", optional(units.ParseSize), "the memory that each books, as a `SIZE`")
	parsed(set, &change.MaxMembers, "max-members", optional(spec.Whole), "the `NUMBER` of members that it may use at once")
	parsed(set, &change.AtOnce, "at-once", optional(spec.Whole), "the `NUMBER` of the current step's subtasks that may run at once; 0 is no limit")
	parsed(set, &change.MaxRuntimeSlots, "max-runtime-slots", optional(spec.Whole), "a cap on SUBLET_SLOTS, as a `NUMBER`; 0 is none")
	parsed(set, &change.Priority, "priority", optional(spec.Priority), "a `NUMBER` from 1 to 1024; lower starts first")
	parsed(set, &change.Retries, "retries", optional(spec.Whole), "the `NUMBER` of retries that each subtask has")
	parsed(set, &change.Time, "time", spec.TimeLimit, "the `DURATION` for which each subtask may run; 0 is no limit")
	parsed(set, &change.Meta, "meta", optional(func(text string) (string, error) { return text, fleet.CheckMeta(text) }), "its meta, as `JSON`")
}

func getCommand() *cobra.Command {
	var opts client.GetOptions
	cmd := workCommand("get NAME [DIR]", "Fetch the files that a task has made, so far or in the end", func(ctx context.Context, s *session) error {
		name, _, _ := strings.Cut(s.args[0], "/")
		dir := filepath.Join(client.OutDir(name), opts.Step)
		if len(s.args) > 1 {
			dir = s.args[1]
		}
		fetched, err := s.Get(ctx, s.args[0], dir, opts)
		if err != nil && len(fetched) == 0 {
			return err
		}
		if err == nil && name == s.args[0] {
			s.warnOfStale(dir, fetched)
		}
		rows := mapped(fetched, func(f client.Fetched) object {
			if f.Note != "" {
				s.remark("%s/%d: %s", name, f.Index, f.Note)
			}
			return object{{"index", f.Index}, {"directory", f.Dir}, {"files", append([]string{}, f.Files...)}, {"bytes", f.Bytes}}
		})
		return errors.Join(s.result(rows, func(out *page) { out.line("%s: %s", s.args[0], describeFetched(fetched, dir)) }), err)
	})
	cmd.Long = cmd.Short + ".\n\nEach subtask's go to DIR/INDEX, where DIR is sublet-out/NAME by default, or sublet-out/NAME/STEP with --step. For a program, it fetches each replica's whole directory."
	cmd.Flags().StringVar(&opts.Step, "step", "", "the `STEP` to fetch (default: the last that it has reached)")
	cmd.Flags().BoolVar(&opts.All, "all", false, "fetch the whole directory, with its shipped code and what --output left out")
	parsed(cmd.Flags(), &opts.Attempt, "attempt", spec.Whole, "fetch what the attempt of this `NUMBER` had written when it was stopped")
	return cmd
}

// warnOfStale points out results that an earlier task of the same name has left among these.
func (p printer) warnOfStale(dir string, fetched []client.Fetched) {
	fresh := map[string]bool{}
	for _, f := range fetched {
		fresh[number(f.Index)] = true
	}
	entries, _ := os.ReadDir(dir) // Then nothing is there.
	stale := slices.DeleteFunc(mapped(entries, os.DirEntry.Name), func(name string) bool {
		_, err := strconv.Atoi(name)
		return err != nil || fresh[name]
	})
	if len(stale) > 0 {
		p.remark("sublet: warning: %s also holds %s, from some earlier run", dir, some(stale))
	}
}

func describeFetched(fetched []client.Fetched, dir string) string {
	var files int
	var bytes uint64
	for _, f := range fetched {
		files, bytes = files+len(f.Files), bytes+f.Bytes
	}
	switch {
	case len(fetched) == 0:
		return "it has made no files"
	case len(fetched) == 1:
		dir = fetched[0].Dir
	}
	if files == 0 {
		return dir + " is up to date"
	}
	return fmt.Sprintf("wrote %s (%s) to %s", units.Count(files, "file"), units.Size(bytes), dir)
}
