//go:build linux && (amd64 || arm64)

package nvidia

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
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// A CUDA program opens the uvm node as it initialises, and its card's node again as it makes a context there. Both come
// before it allocates anything.

const (
	uvmNode = "nvidia-uvm"
	// nodesVariable names the directory whose nodes are watched, if that is not /dev. With it, an agent on a stand-in
	// for the driver takes no notice of the machine's real cards.
	nodesVariable = "SUBLET_NVIDIA_NODES"
	rewatchEvery  = time.Second
	// forkedOnly is the kernel's PF_FORKNOEXEC.
	forkedOnly = 0x40
)

var (
	// monitors are the beginnings of the names of programs that open the same nodes only to look.
	monitors = []string{"nvidia-", "nv-", "dcgm", "nvtop", "nvitop", "gpustat", "btop"}
	// drawers are the libraries that a process has once it draws with a card, by OpenGL, EGL or Vulkan.
	drawers = []string{"/libGLX_nvidia.", "/libEGL_nvidia.", "/libnvidia-glcore.", "/libnvidia-eglcore."}
)

func nodePath(name string) string {
	return filepath.Join(cmp.Or(os.Getenv(nodesVariable), "/dev"), name)
}

// WatchOpens uses inotify, which needs no privilege. The permission events of fanotify are not sent for devices.
func (m *monitor) WatchOpens(ctx context.Context, opened func()) error {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return fmt.Errorf("watching the cards' nodes: %w", err)
	}
	events, buffer := os.NewFile(uintptr(fd), "inotify"), make([]byte, 4096)
	defer events.Close()
	for ctx.Err() == nil {
		// Nodes are made on first use, and may be made anew.
		_, _ = unix.InotifyAddWatch(fd, nodePath(uvmNode), unix.IN_OPEN)
		for _, c := range m.all() {
			if c.node != "" {
				_, _ = unix.InotifyAddWatch(fd, nodePath(c.node), unix.IN_OPEN)
			}
		}
		_ = events.SetReadDeadline(time.Now().Add(rewatchEvery)) // The descriptor does not block, so it takes one.
		wakeUp := context.AfterFunc(ctx, func() { _ = events.SetReadDeadline(time.Now()) })
		_, err := events.Read(buffer)
		if wakeUp(); err == nil {
			opened()
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			return fmt.Errorf("watching the cards' nodes: %w", err)
		}
	}
	return nil
}

// Opener goes by the names of a process's descriptors, which are the same in a container.
func (m *monitor) Opener(pid int) (opens map[string]int) {
	process, _ := procfs.NewProc(pid)
	files, _ := process.FileDescriptorTargets() // It has ended, or is another account's.
	if !slices.Contains(files, nodePath(uvmNode)) || !computes(process) || m.Draws(pid) {
		return nil
	}
	environment, _ := process.Environ() // Then it may use any card.
	opens = map[string]int{}
	for _, c := range visible(m.all(), environment) {
		opens[c.UUID] = 0
		for _, file := range files {
			if file == nodePath(c.node) {
				opens[c.UUID]++
			}
		}
	}
	return opens
}

// computes tells a process that may run kernels from others that have the uvm node open.
func computes(process procfs.Proc) bool {
	stat, err := process.Stat()
	if err != nil || slices.ContainsFunc(monitors, func(name string) bool { return strings.HasPrefix(stat.Comm, name) }) {
		return false
	}
	// A data loader's workers inherit their trainer's descriptors, and CUDA refuses to work in such a fork.
	if stat.Flags&forkedOnly != 0 {
		parent, _ := procfs.NewProc(stat.PPID)
		if files, _ := parent.FileDescriptorTargets(); slices.Contains(files, nodePath(uvmNode)) {
			return false
		}
	}
	return hasLibrary(process.PID, "/libcuda.")
}

func (*monitor) Draws(pid int) bool { return hasLibrary(pid, drawers...) }

func hasLibrary(pid int, names ...string) bool {
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid)) // It has ended, or is another account's.
	text := string(maps)
	return slices.ContainsFunc(names, func(name string) bool { return strings.Contains(text, name) })
}

// visible returns the cards that a process with this environment may use. In doubt, that is all of them.
func visible(cards []*card, environment []string) (chosen []*card) {
	values := map[string]string{}
	for _, pair := range environment {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	list, limited := values["CUDA_VISIBLE_DEVICES"]
	if !limited {
		return cards
	}
	// CUDA numbers the fastest card first unless it is told otherwise, and a container's cards from 0.
	alike := !slices.ContainsFunc(cards, func(c *card) bool { return c.Model != cards[0].Model })
	_, contained := values["NVIDIA_VISIBLE_DEVICES"]
	sameNumbers := !contained && (alike || values["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID")
	for item := range strings.SplitSeq(list, ",") {
		item = strings.TrimSpace(item)
		index, err := strconv.Atoi(item)
		numbered := err == nil && index >= 0
		if numbered && !sameNumbers {
			return cards
		}
		i := slices.IndexFunc(cards, func(c *card) bool {
			return numbered && c.Index == index || strings.HasPrefix(item, "GPU-") && strings.HasPrefix(c.UUID, item)
		})
		// CUDA ignores all that follows an entry which names no card.
		if i < 0 {
			break
		}
		chosen = append(chosen, cards[i])
	}
	return chosen
}
