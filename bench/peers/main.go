//go:build linux

// Peers measures sublet beside other schedulers, on the same work, and prints a table.
// It needs root, and what bench/peers/get installs.
//
// Times are medians of 21 starts, 7 small moves, 3 large ones and 5 kills. An idle agent's memory is the sum of its
// resident sizes, and memory per guest is the growth in proportional size for 40 sleepers, without the sleepers.
//
// Each system runs in namespaces of its own, with no network but loopback, and nothing of it outlives its turn.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

var (
	subletPath = flag.String("sublet", "bin/sublet", "the binary to measure")
	guestPath  = flag.String("guest", "bin/guest", "the test guest")
	toolsPath  = flag.String("tools", ".tools", "where bench/peers/get has put the peers")
	only       = flag.String("systems", "sublet,nomad,slurm,htcondor", "which to measure")
	matching   = flag.String("measures", "", "take only the measures whose names match this")
	inside     = flag.Bool("inside", false, "measure one system, in namespaces that are made already")
)

var systems = map[string]func(*lab) system{
	"sublet": newSublet, "nomad": newNomad, "slurm": newSlurm, "htcondor": newCondor,
}

// figures are one system's, by measure.
type figures map[string]float64

func main() {
	log.SetFlags(log.Ltime)
	if flag.Parse(); *inside {
		must(json.NewEncoder(os.Stdout).Encode(measure(newLab(), systems[*only], regexp.MustCompile(*matching))))
		return
	}
	if os.Geteuid() != 0 {
		log.Fatal("making namespaces needs root; run this with sudo")
	}
	names, all := strings.Split(*only, ","), map[string]figures{}
	for _, name := range names {
		if systems[name] == nil {
			log.Fatalf("%q is none of sublet, nomad, slurm and htcondor", name)
		}
		var err error
		if all[name], err = apart(name); err != nil {
			log.Fatalf("measuring %s: %v; bench/peers/get installs the peers, and -systems leaves one out", name, err)
		}
	}
	printTable(names, all)
}

func apart(name string) (f figures, err error) {
	dir, err := os.MkdirTemp("", "sublet-peers-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	namespaces := []string{"--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", self}
	cmd := exec.CommandContext(context.Background(), "unshare",
		slices.Concat(namespaces, os.Args[1:], []string{"-inside", "-systems", name})...)
	cmd.Env, cmd.Stderr, cmd.SysProcAttr =
		append(os.Environ(), "TMPDIR="+dir), os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := cmd.Output()
	if err != nil {
		return nil, err
	}
	return f, json.Unmarshal(output, &f)
}

// rows give each measure's target, from the figures of the same run. It is 0 if a peer that it depends on was left out.
var rows = []struct {
	measure string
	atLeast bool
	target  func(map[string]figures, string) float64
}{
	{startMS, false, partOf("slurm", 0.7)},
	{noOpsRate, true, func(all map[string]figures, m string) float64 {
		return max(all["sublet"][xargsRate]/2, 20*max(all["nomad"][m], all["slurm"][m], all["htcondor"][m]))
	}},
	{xargsRate, true, fixed(0)},
	{smallGapMS, false, partOf("nomad", 0.2)},
	{largeGapMS, false, partOf("nomad", 0.01)},
	{failoverMS, false, partOf("nomad", 0.5)},
	{placingRate, true, fixed(10_000)},
	{idleMiB, false, fixed(40)},
	{idlePercent, false, fixed(0.3)},
	{guestMiB, false, fixed(1)},
}

func fixed(target float64) func(map[string]figures, string) float64 {
	return func(map[string]figures, string) float64 { return target }
}

func partOf(peer string, part float64) func(map[string]figures, string) float64 {
	return func(all map[string]figures, measure string) float64 { return part * all[peer][measure] }
}

func printTable(names []string, all map[string]figures) {
	fmt.Printf("| Measure | %s | Target |\n|%s\n", strings.Join(names, " | "), strings.Repeat("---|", len(names)+2))
	for _, row := range rows {
		cells := []string{row.measure}
		for _, name := range names {
			cell := ""
			if figure, taken := all[name][row.measure]; taken {
				cell = number(figure)
			}
			cells = append(cells, cell)
		}
		target, own := row.target(all, row.measure), all["sublet"][row.measure]
		verdict := ""
		if target != 0 {
			verdict = number(target)
		}
		if target != 0 && own != 0 && (row.atLeast && own < target || !row.atLeast && own > target) {
			verdict += ", missed"
		}
		fmt.Printf("| %s | %s |\n", strings.Join(cells, " | "), verdict)
	}
}

func number(x float64) string {
	if x >= 100 {
		return fmt.Sprintf("%.0f", x)
	}
	return fmt.Sprintf("%.3g", x)
}
