package work

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/returns"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func waitCommand() *cobra.Command {
	cmd := cli.WorkCommand("wait NAME…", "Wait for tasks to end, and exit with the code of the first that failed",
		func(ctx context.Context, s *cli.Session) error {
			// A misspelt name shows at once, not after the hours that the one before it takes.
			for _, name := range s.Args {
				if bare, _, ok := strings.Cut(name, "/"); ok {
					return cli.Usage("wait is for a whole task; name %.63s", bare)
				}
				if _, err := s.Progress(ctx, name); err != nil {
					return err
				}
			}
			spool, err := returns.Open()
			if err = cmp.Or(err, spool.Wake()); err != nil {
				return err
			}
			var tasks []*pb.WorkView
			var code cli.ExitCode
			for _, name := range s.Args {
				task, err := s.Watch(ctx, name, client.WatchOptions{Until: noticeHold(s)})
				if err == nil {
					err = spool.Await(ctx, s.Keyspace(), name)
				}
				if err != nil {
					return err
				}
				if !s.JSON {
					TellConsumed(ctx, s, name)
				}
				tasks, code = append(tasks, task), cmp.Or(code, ExitOf(task))
			}
			return Failing(code, s.Result(cli.JSONList(tasks), func(out *cli.Page) {
				for _, task := range tasks {
					out.Line("%s", strings.TrimSuffix(task.GetName()+": "+task.GetSummary().GetWords()+": "+
						task.GetSummary().GetError().GetText(), ": "))
				}
			}), s.Printer)
		})
	return cmd
}

// noticeHold says when a task that is being waited for is itself waiting for its user.
func noticeHold(s *cli.Session) func(*pb.WorkView) bool {
	var last string
	return func(task *pb.WorkView) bool {
		if state := task.GetState(); state != last &&
			(state == fleet.Word(fleet.Paused) || state == fleet.Word(fleet.Awaiting)) {
			s.Remark("%s is %s; `sublet why %s` says what it needs", task.GetName(), state, task.GetName())
		}
		last = task.GetState()
		return false
	}
}

const someSubtasks = "NAME/INDEX, or a range such as NAME/3-7,12, is for those subtasks of the current step alone."

type taskRequest func(*client.Client, context.Context, string) (*pb.WriteReply, error)

func requestCommand(verb, short string, request taskRequest, passing ...pb.TaskState) *cobra.Command {
	var detach bool
	cmd := cli.WorkCommand(verb+" NAME…", short, func(ctx context.Context, s *cli.Session) error {
		return requestEach(ctx, s, request, detach, passing...)
	})
	cmd.Long = cmd.Short + ".\n\n" + someSubtasks
	if len(passing) > 0 {
		cmd.Flags().BoolVar(&detach, "detach", false, "do not wait for its subtasks to stop")
	}
	return cmd
}

// requestEach waits for as long as each task is in one of the passing states.
func requestEach(ctx context.Context, s *cli.Session, request taskRequest, detach bool, passing ...pb.TaskState) error {
	all := &pb.WriteReply{}
	var refused error
	var asked []string
	for _, name := range s.Args {
		reply, err := request(s.Client, ctx, name)
		all.Effects, refused = append(all.Effects, reply.GetEffects()...), errors.Join(refused, err)
		asked = append(asked, slices.Repeat([]string{name}, len(reply.GetEffects()))...)
	}
	for i, effect := range all.GetEffects() {
		some := strings.Contains(effect.GetName(), "/")
		if detach || effect.GetNote() != "" || some && len(passing) == 0 {
			continue
		}
		if some {
			if err := s.AwaitStopped(ctx, asked[i]); err != nil {
				return err
			}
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
	return errors.Join(s.Effects(all, nil), refused)
}

func modifyCommand() *cobra.Command {
	change := &pb.Modification{}
	cmd := cli.WorkCommand("modify NAME", "Change a task that is pending, running or paused",
		func(ctx context.Context, s *cli.Session) error {
			return s.Effects(s.Modify(ctx, s.Args[0], change))
		})
	cmd.Long = cmd.Short + ".\n\nA running subtask sees a new SUBLET_SLOTS or meta when it next starts. " +
		"One that has no room to grow where it is saves, stops and waits for room."
	modificationFlags(cmd.Flags(), change)
	return cmd
}

func modificationFlags(set *pflag.FlagSet, change *pb.Modification) {
	cli.ParsedFlag(set, &change.CpuMillis, "cpu", cli.Optional(spec.Cores), "the `CORES` that each subtask books")
	cli.ParsedFlag(set, &change.CpuMillis, "slots", cli.Optional(spec.Cores), "the same as --cpu, in `CORES`")
	cli.ParsedFlag(set, &change.MemoryBytes, "memory", cli.Optional(units.ParseSize),
		"the memory that each books, as a `SIZE`")
	cli.ParsedFlag(set, &change.MaxMembers, "max-members", cli.Optional(spec.Whole),
		"the `NUMBER` of members that it may use at once")
	cli.ParsedFlag(set, &change.AtOnce, "at-once", cli.Optional(spec.Whole),
		"the `NUMBER` of the current step's subtasks that may run at once; 0 is no limit")
	cli.ParsedFlag(set, &change.MaxRuntimeSlots, "max-runtime-slots", cli.Optional(spec.Whole),
		"a cap on SUBLET_SLOTS, as a `NUMBER`; 0 is none")
	cli.ParsedFlag(set, &change.Priority, "priority", cli.Optional(spec.Priority),
		"a `NUMBER` from 1 to 1024; lower starts first")
	cli.ParsedFlag(set, &change.Retries, "retries", cli.Optional(spec.Whole),
		"the `NUMBER` of retries that each subtask has")
	cli.ParsedFlag(set, &change.Time, "time", spec.TimeLimit,
		"the `DURATION` for which each subtask may run; 0 is no limit")
	cli.ParsedFlag(set, &change.Migrate, "migrate", spec.Migrate, "the `MODE`: state, process, fresh or never")
	cli.ParsedFlag(set, &change.Fallback, "fallback", spec.Fallback,
		"with --migrate process, the `CHOICE` of stay or restart for a process that cannot be moved live")
	cli.ParsedFlag(set, &change.Meta, "meta", cli.Optional(func(text string) (string, error) {
		return text, definition.CheckMeta(text)
	}), "its meta, as `JSON`")
}

// Failing gives a command's exit code the last word over sublet's own trouble.
func Failing(code cli.ExitCode, err error, p cli.Printer) error {
	if code == 0 {
		return err
	}
	if err != nil {
		p.Remark("sublet: %v", err)
	}
	return code
}

// ExitOf is the code with which a task that has ended makes a command exit.
func ExitOf(task *pb.WorkView) cli.ExitCode {
	if task.GetState() == fleet.Word(fleet.Succeed) {
		return 0
	}
	return cli.ExitCode(min(max(task.GetSummary().GetError().GetExitCode(), cli.ExitFailure), 255))
}

func deleteCommand() *cobra.Command {
	var detach bool
	cmd := cli.WorkCommand("delete NAME…", "Stop programs or tasks, and remove their directories, outputs and results; "+
		"or remove pools and accounts", func(ctx context.Context, s *cli.Session) error {
		reply, err := s.Delete(ctx, s.Args...)
		for _, effect := range reply.GetEffects() {
			if detach || effect.GetResult() != "deleting" {
				continue
			}
			gone, err := s.AwaitDeleted(ctx, effect.GetName())
			if err != nil {
				return err
			}
			if gone {
				effect.Result = "deleted"
			} else {
				effect.Note = "(its member is down, so it goes when its lease has run out)"
			}
		}
		return s.Effects(reply, err)
	})
	cmd.Flags().BoolVar(&detach, "detach", false, "do not wait for them to stop")
	return cmd
}
