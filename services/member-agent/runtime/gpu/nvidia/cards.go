//go:build linux && (amd64 || arm64)

package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

// The two uvm nodes may not exist until CUDA is first initialised.
var sharedDevices = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}

type monitor struct {
	lib   *nvml
	lanes lanes[*card]
	mu    sync.Mutex
	// cards only grows.
	cards []*card
}

type card struct {
	gpu.Card
	device device
	// node is the name of its own device file, if that is known.
	node string
	// The card's lane guards the rest.
	lastSample uint64
	examinedAt time.Time
	fault      string
}

func (m *monitor) all() []*card {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.cards
}

// Discover has the lane of no card.
func (m *monitor) Discover(ctx context.Context) error {
	_, err := inLane(ctx, &m.lanes, nil, func() (struct{}, error) { return struct{}{}, m.discover() })
	return err
}

// discover passes over a card that cannot be described, so that one broken card does not hide the others.
func (m *monitor) discover() error {
	var count uint32
	failure := m.lib.count(&count).err()
	for index := range count {
		c, err := describe(m.lib, index)
		if err != nil && !errors.Is(err, nvmlNoPermission) {
			failure = fmt.Errorf("card %d: %w", index, err)
		}
		if err == nil && !slices.ContainsFunc(m.all(), func(known *card) bool { return known.UUID == c.UUID }) {
			m.mu.Lock()
			m.cards = append(m.cards, c)
			m.mu.Unlock()
		}
	}
	if len(m.all()) == 0 {
		return failure
	}
	return nil
}

func describe(lib *nvml, index uint32) (*card, error) {
	var d device
	if err := lib.handle(index, &d).err(); err != nil {
		return nil, err
	}
	uuid, name := make([]byte, textSize), make([]byte, textSize)
	usable, _, code := lib.memory(d)
	if err := cmp.Or(code.optional(), lib.uuid(d, &uuid[0], textSize).err(),
		lib.name(d, &name[0], textSize).err()); err != nil {
		return nil, err
	}
	// A card that shares the host's memory gives this answer. One that may not be asked gives another.
	unified := code == nvmlNotSupported
	if unified {
		var err error
		if usable, _, err = hostMemory(); err != nil {
			return nil, err
		}
	}
	node, devices := "", slices.Clone(sharedDevices)
	// A node's number need not be the card's index.
	if minor := uint32(0); lib.minor(d, &minor) == nvmlOK {
		node = fmt.Sprint("nvidia", minor)
		devices = slices.Insert(devices, 0, "/dev/"+node)
	}
	return &card{device: d, node: node, Card: gpu.Card{
		UUID: unix.ByteSliceToString(uuid), Model: unix.ByteSliceToString(name), Index: int(index), MemoryBytes: usable,
		Devices: devices, Unified: unified,
	}}, nil
}

// hostMemory counts as used what the kernel could not give to a card.
func hostMemory() (total, used uint64, err error) {
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, 0, err
	}
	info, err := fs.Meminfo()
	if err != nil || info.MemAvailableBytes == nil || info.MemTotalBytes == nil {
		return 0, 0, errors.Join(errors.New("the kernel does not say how much memory is available"), err)
	}
	return *info.MemTotalBytes, *info.MemTotalBytes - min(*info.MemAvailableBytes, *info.MemTotalBytes), nil
}

func (m *monitor) Cards() (cards []gpu.Card) {
	for i, c := range m.all() {
		cards = append(cards, c.Card)
		cards[i].Devices = slices.Clone(c.Devices)
	}
	return cards
}
