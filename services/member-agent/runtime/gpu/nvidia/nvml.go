//go:build linux && (amd64 || arm64)

package nvidia

import (
	"errors"
	"fmt"
	"structs"
	"unsafe"
)

var errNoDriver = errors.New("there is no driver")

// nvmlCode is nvmlReturn_t.
type nvmlCode int32

const (
	nvmlOK                nvmlCode = 0
	nvmlNotSupported      nvmlCode = 3
	nvmlNoPermission      nvmlCode = 4
	nvmlNotFound          nvmlCode = 6
	nvmlInsufficientSize  nvmlCode = 7
	nvmlInsufficientPower nvmlCode = 8
	nvmlDriverNotLoaded   nvmlCode = 9
	nvmlLibraryNotFound   nvmlCode = 12
	nvmlGPULost           nvmlCode = 15
	nvmlResetRequired     nvmlCode = 16
	nvmlVersionMismatch   nvmlCode = 18
	nvmlGPUNotFound       nvmlCode = 28
)

const (
	textSize       = 96
	notAvailable   = ^uint64(0)
	eccUncorrected = 1
	eccVolatile    = 0
	migEnabled     = 1
	computeShared  = 0
	memoryVersion2 = uint32(unsafe.Sizeof(memoryV2{})) | 2<<24
)

func (c nvmlCode) Error() string {
	switch c {
	case nvmlNoPermission:
		return "NVML has no permission to use the card"
	case nvmlInsufficientPower:
		return "the card's power cables are not properly attached"
	case nvmlGPULost:
		return faultLost
	case nvmlVersionMismatch:
		return "NVML and the kernel's module differ in version, as they do after an upgrade; reboot the machine"
	}
	return fmt.Sprint("NVML error ", int32(c))
}

func (c nvmlCode) err() error {
	if c == nvmlOK {
		return nil
	}
	return c
}

// optional forgives a question that this card cannot answer.
func (c nvmlCode) optional() error {
	if c == nvmlNotSupported || c == nvmlNoPermission {
		return nil
	}
	return c.err()
}

type (
	device   uintptr
	memoryV1 struct {
		_                 structs.HostLayout
		total, free, used uint64
	}
	memoryV2 struct {
		_                           structs.HostLayout
		version                     uint32
		total, reserved, free, used uint64
	}
	utilisation struct {
		_      structs.HostLayout
		gpu, _ uint32
	}
	// processRoom is room for one entry of a list of processes, in the longer of the forms that processesIn reads.
	processRoom   [4]uint64
	processSample struct {
		_           structs.HostLayout
		pid         uint32
		micros      uint64
		sm, _, _, _ uint32
	}
)

type nvml struct {
	installed         installation
	count             func(*uint32) nvmlCode
	handle            func(uint32, *device) nvmlCode
	uuid, name        func(device, *byte, uint32) nvmlCode
	minor             func(device, *uint32) nvmlCode
	memoryV1          func(device, *memoryV1) nvmlCode
	utilisation       func(device, *utilisation) nvmlCode
	compute, graphics func(device, *uint32, *processRoom) nvmlCode
	samples           func(device, *processSample, *uint32, uint64) nvmlCode
	computeMode       func(device, *int32) nvmlCode
	eccErrors         func(d device, kind, counter int32, count *uint64) nvmlCode
	// An older driver leaves these nil.
	memoryV2 func(device, *memoryV2) nvmlCode
	migMode  func(d device, current, pending *uint32) nvmlCode
}

func loadNVML(path string) (*nvml, error) {
	lib, err := load(path)
	if err != nil {
		return nil, errNoDriver
	}
	var start func() nvmlCode
	n := &nvml{installed: installationOf(lib, "nvmlInit_v2")}
	need := func(function any, names ...string) {
		if !lib.bind(function, names...) {
			err = fmt.Errorf("it is too old to have %s", names[len(names)-1])
		}
	}
	need(&start, "nvmlInit_v2")
	need(&n.count, "nvmlDeviceGetCount_v2")
	need(&n.handle, "nvmlDeviceGetHandleByIndex_v2")
	need(&n.uuid, "nvmlDeviceGetUUID")
	need(&n.name, "nvmlDeviceGetName")
	need(&n.minor, "nvmlDeviceGetMinorNumber")
	need(&n.memoryV1, "nvmlDeviceGetMemoryInfo")
	need(&n.utilisation, "nvmlDeviceGetUtilizationRates")
	need(&n.compute, "nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetComputeRunningProcesses_v2")
	need(&n.graphics, "nvmlDeviceGetGraphicsRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v2")
	need(&n.samples, "nvmlDeviceGetProcessUtilization")
	need(&n.computeMode, "nvmlDeviceGetComputeMode")
	need(&n.eccErrors, "nvmlDeviceGetTotalEccErrors")
	lib.bind(&n.memoryV2, "nvmlDeviceGetMemoryInfo_v2")
	lib.bind(&n.migMode, "nvmlDeviceGetMigMode")
	if err != nil {
		return nil, err
	}
	code := start()
	if code == nvmlDriverNotLoaded || code == nvmlLibraryNotFound || code == nvmlGPUNotFound {
		return nil, errNoDriver
	}
	return n, code.err()
}

// memory leaves out what the driver reserves for itself, where it can tell. Either way, what is not used is free.
func (n *nvml) memory(d device) (usable, used uint64, code nvmlCode) {
	if v2 := (memoryV2{version: memoryVersion2}); n.memoryV2 != nil && n.memoryV2(d, &v2) == nvmlOK {
		return v2.total - v2.reserved, v2.used, nvmlOK
	}
	var v1 memoryV1
	code = n.memoryV1(d, &v1)
	return v1.total, v1.used, code
}

// list makes a call that fills an array, with more room until all fits.
func list[T any](call func(count *uint32, first *T) nvmlCode) ([]T, nvmlCode) {
	// The call for samples refuses room for fewer than 100, however few it has.
	for room := uint32(128); room <= 1<<16; room *= 4 {
		items, count := make([]T, room), room
		code := call(&count, &items[0])
		if code == nvmlInsufficientSize {
			continue
		}
		if code != nvmlOK {
			return nil, code
		}
		return items[:min(count, room)], nvmlOK
	}
	return nil, nvmlInsufficientSize
}
