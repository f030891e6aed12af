//go:build linux

package runtime

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"

	"github.com/sublet/sublet/services/member-agent/reconcile"
)

// Ports come from below the kernel's ephemeral range, where no outgoing connection can take one before the guest
// binds it.
const (
	firstPort, portCount = 20000, 10000
	portTries            = 1000
)

// reservePorts picks free ports, keeping those that the guest had before if it can. Call release after the launch.
func (m *Machine) reservePorts(
	ctx context.Context, count uint32, before []uint32,
) (ports []uint32, release func(), err error) {
	if count == 0 {
		return nil, func() {}, nil
	}
	m.launching.Lock()
	var taken []uint32
	runs, _ := m.Supervisor.Runs(reconcile.Living)
	for _, run := range runs {
		taken = append(taken, run.GetLaunch().GetPorts()...)
	}
	for try := range portTries {
		port := firstPort + rand.Uint32N(portCount)
		if try < len(before) {
			port = before[try]
		}
		if !slices.Contains(taken, port) && bindable(ctx, port) {
			if ports, taken = append(ports, port), append(taken, port); len(ports) == int(count) {
				return ports, m.launching.Unlock, nil
			}
		}
	}
	m.launching.Unlock()
	return nil, nil, errors.New("could not start: the member has no free port")
}

func bindable(ctx context.Context, port uint32) bool {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint(":", port))
	return err == nil && listener.Close() == nil
}
