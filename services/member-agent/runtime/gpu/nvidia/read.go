//go:build linux && (amd64 || arm64)

package nvidia

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

const (
	faultLost  = "the card is lost"
	faultReset = "the card needs a reset"
	faultECC   = "the card has uncorrected ECC errors"
	faultMIG   = "the card is in MIG mode"
	// In any other mode, a guest's context would make the owner's program fail before it was ever listed.
	faultMode   = "the card cannot be shared in its compute mode; `nvidia-smi -c DEFAULT` changes that"
	faultMemory = "the card does not say how much memory it has"

	// Readings are taken many times a second, and these faults are rare.
	examineEvery = 2 * time.Second
)

func (m *monitor) Read(ctx context.Context, uuid string) (gpu.Reading, error) {
	cards := m.all()
	i := slices.IndexFunc(cards, func(c *card) bool { return c.UUID == uuid })
	if i < 0 {
		return gpu.Reading{}, fmt.Errorf("there is no card %s", uuid)
	}
	r, err := inLane(ctx, &m.lanes, cards[i], func() (gpu.Reading, error) { return m.read(cards[i]) })
	switch {
	case errors.Is(err, nvmlGPULost):
		return gpu.Reading{Fault: faultLost}, nil
	case errors.Is(err, nvmlResetRequired):
		return gpu.Reading{Fault: faultReset}, nil
	case err != nil && r.Fault == "":
		return gpu.Reading{}, fmt.Errorf("reading %s: %w", uuid, err)
	}
	return r, nil
}

func (m *monitor) read(c *card) (gpu.Reading, error) {
	if time.Since(c.examinedAt) >= examineEvery {
		c.fault, c.examinedAt = m.examine(c), time.Now()
	}
	var rates utilisation
	errRates := m.lib.utilisation(c.device, &rates).optional()
	_, used, code := m.lib.memory(c.device)
	processes, errProcesses := m.processes(c)
	samples, samplesCode := m.samples(c)
	r := gpu.Reading{
		UsedBytes: used, Utilisation: float64(min(rates.gpu, 100)) / 100, Processes: processes, Samples: samples,
		Fault: c.fault,
	}
	if r.Unsampled = samplesCode != nvmlOK; m.lib.installed.replaced() {
		r.Withdrawn = upgraded
	}
	errMemory := code.optional()
	if c.Unified {
		_, r.UsedBytes, errMemory = hostMemory()
	}
	return r, cmp.Or(errProcesses, errMemory, errRates, samplesCode.optional())
}

func (m *monitor) examine(c *card) string {
	var mode, pending uint32
	if m.lib.migMode != nil && m.lib.migMode(c.device, &mode, &pending) == nvmlOK && mode == migEnabled {
		return faultMIG
	}
	if mode := int32(0); m.lib.computeMode(c.device, &mode) == nvmlOK && mode != computeShared {
		return faultMode
	}
	if c.MemoryBytes == 0 {
		return faultMemory
	}
	if count := uint64(0); m.lib.eccErrors(c.device, eccUncorrected, eccVolatile, &count) == nvmlOK && count > 0 {
		return faultECC
	}
	return ""
}

func (m *monitor) samples(c *card) (uses []gpu.Use, code nvmlCode) {
	// Samples are stamped by the wall clock, which may be set back.
	if now := time.Now(); c.lastSample > uint64(now.Add(time.Second).UnixMicro()) {
		c.lastSample = uint64(now.UnixMicro())
	}
	since := c.lastSample
	samples, code := list(func(count *uint32, first *processSample) nvmlCode {
		return m.lib.samples(c.device, first, count, since)
	})
	if code == nvmlNotFound {
		code = nvmlOK
	}
	for _, s := range samples {
		// Some drivers pad the array with empty or wild entries.
		if s.pid != 0 && s.sm <= 100 && s.micros > since {
			uses, c.lastSample = append(uses, gpu.Use{PID: int(s.pid), Share: float64(s.sm) / 100}), max(c.lastSample, s.micros)
		}
	}
	return uses, code
}
