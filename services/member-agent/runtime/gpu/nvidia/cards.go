//go:build linux && (amd64 || arm64)

package nvidia

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

// The two uvm nodes may not exist until CUDA is first initialised.
var sharedDevices = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}

type monitor struct {
	lib   *nvml
	cards []*card
	lanes lanes[*card]
}

type card struct {
	gpu.Card
	device device
	// The card's lane guards the rest.
	lastSample uint64
	examinedAt time.Time
	fault      string
}

// newMonitor passes over a card that cannot be described, so that one broken card does not hide the others.
func newMonitor(lib *nvml) (*monitor, error) {
	var count uint32
	failure := lib.count(&count).err()
	m := &monitor{lib: lib}
	for index := range count {
		if c, err := describe(lib, index); err == nil {
			m.cards = append(m.cards, c)
		} else if !errors.Is(err, nvmlNoPermission) {
			failure = fmt.Errorf("card %d: %w", index, err)
		}
	}
	if len(m.cards) == 0 {
		return m, failure
	}
	return m, nil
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
	devices := slices.Clone(sharedDevices)
	// A node's number need not be the card's index.
	if minor := uint32(0); lib.minor(d, &minor) == nvmlOK {
		devices = slices.Insert(devices, 0, fmt.Sprint("/dev/nvidia", minor))
	}
	return &card{device: d, Card: gpu.Card{
		UUID: unix.ByteSliceToString(uuid), Model: unix.ByteSliceToString(name), Index: int(index), MemoryBytes: usable,
		Devices: devices,
	}}, nil
}

func (m *monitor) Cards() []gpu.Card {
	cards := make([]gpu.Card, len(m.cards))
	for i, c := range m.cards {
		cards[i] = c.Card
		cards[i].Devices = slices.Clone(c.Devices)
	}
	return cards
}
