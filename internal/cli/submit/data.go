package submit

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/bring"
	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/cli/shipping"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func dataCommand() *cobra.Command {
	push := cli.WorkCommand("push NAME PATH", "Store a file or directory as the newest version of a data set", pushData)
	push.Example = "  sublet data push cifar ~/datasets/cifar\n  sublet run --data cifar:data -- python train.py"
	list := cli.WorkCommand("ls", "List data sets and their versions", listData)
	remove := cli.WorkCommand("rm NAME", "Remove a data set, or as NAME@VERSION one version",
		func(ctx context.Context, s *cli.Session) error { return s.Effects(s.RemoveData(ctx, s.Args[0])) })
	serve := cli.WorkCommand("serve WORK",
		"Serve from here the data of some work that is too large for the store", serveData)
	list.Aliases, remove.Aliases = []string{"list"}, []string{"delete"}
	push.ValidArgsFunction, list.ValidArgsFunction = nil, cobra.NoFileCompletions
	remove.ValidArgsFunction = cobra.NoFileCompletions
	cmd := cli.Parent("data", "Keep named data sets, for `run --data NAME`")
	cmd.AddCommand(push, list, remove, serve)
	return cmd
}

func pushData(ctx context.Context, s *cli.Session) error {
	bar := shipping.NewBar(s.Printer)
	pushed, err := s.PushData(ctx, s.Args[0], s.Args[1], bar.Draw)
	if bar.Clear(); err != nil {
		return err
	}
	warn(s.Printer, pushed.Warnings())
	name, version, _ := bring.ParseDataSet(pushed.GetName()) // The leader made it.
	layer := pushed.Layer
	return s.Result(cli.Object{
		{"name", name}, {"version", version}, {"result", pushed.GetResult()},
		{"files", layer.GetFiles()}, {"bytes", layer.GetBytes()},
		{"sent_bytes", pushed.SentBytes()},
	}, func(out *cli.Page) {
		out.Line("%s %s (%s of %s, %s sent)", pushed.GetName(), pushed.GetResult(),
			units.Count(int(layer.GetFiles()), "file"), units.Size(layer.GetBytes()), units.Size(pushed.SentBytes()))
	})
}

func listData(ctx context.Context, s *cli.Session) error {
	sets, err := s.DataSets(ctx)
	if err != nil {
		return err
	}
	objects, rows := []cli.Object{}, [][]string{}
	for _, set := range sets {
		for _, v := range set.GetVersions() {
			layer := v.GetLayer()
			objects = append(objects, cli.Object{
				{"name", set.GetName()}, {"version", v.GetNumber()},
				{"keyspace", set.GetKeyspace()}, {"files", layer.GetFiles()},
				{"bytes", layer.GetBytes()}, {"path", layer.GetPath()},
				{"manifest", layer.GetManifest()},
				{"pushed_by", v.GetPushedBy()}, {"pushed_at", v.GetPushedAt()},
			})
			rows = append(rows, []string{
				set.GetName(), cli.Number(v.GetNumber()), cli.Number(layer.GetFiles()), units.Size(layer.GetBytes()),
				layer.GetPath(), v.GetPushedBy(), cli.Clock(v.GetPushedAt()),
			})
		}
	}
	return s.Result(objects, func(out *cli.Page) { out.List("NAME|VERSION|FILES|SIZE|PATH|PUSHED BY|PUSHED", rows) })
}

// serveData stays until a task has ended, or for a program until Ctrl-C.
func serveData(ctx context.Context, s *cli.Session) error {
	work, err := s.Show(ctx, s.Args[0])
	if err != nil {
		return err
	}
	layers, err := s.ResumeLayers(ctx, cmp.Or(work.GetRecipe().GetSpec(), work.GetSpec()))
	if err != nil {
		return fmt.Errorf("%s: %w", work.GetName(), err)
	}
	s.Remark("serving the data of %s; Ctrl-C stops that, and leaves the work as it is", work.GetName())
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if work.GetTask() != nil {
		go func() {
			_, _ = s.Watch(ctx, work.GetName(), client.WatchOptions{}) // One that is gone needs no data either.
			stop()
		}()
	}
	return layers.Serve(ctx)
}

// pullCommand is what the task runs that pulls an image with a secret.
func pullCommand() *cobra.Command {
	return &cobra.Command{
		Use: bring.PullCommand + " REF ARCHITECTURE VARIABLE KNOWN", Hidden: true, Args: cli.Takes,
		RunE: func(cmd *cobra.Command, args []string) error {
			return bring.PullHere(cmd.Context(), args[0], args[1], args[2], args[3])
		},
	}
}

// tellOfServing follows a submission. attached says whether this process stays to serve what the store does not hold.
func tellOfServing(p cli.Printer, name string, spec *pb.Spec, attached bool) {
	told := map[string]bool{}
	for _, layer := range spec.GetLayers() {
		if layer.GetServedBy() == "" || told[layer.GetManifest()] {
			continue
		}
		told[layer.GetManifest()] = true
		what := fmt.Sprintf("%s (%s) is too large for the store", shipping.NameOf(layer), units.Size(layer.GetBytes()))
		if attached {
			p.Remark("sublet: %s, so members fetch it from here; stay attached until %s has started", what, name)
		} else {
			p.Remark("sublet: warning: %s; unless a member holds it, %s waits until you run `sublet data serve %[2]s`",
				what, name)
		}
	}
}
