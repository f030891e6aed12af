//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
)

// Ports come from below the kernel's ephemeral range, where no outgoing connection can take one before the guest binds it.
const (
	firstPort, portCount = 20000, 10000
	portTries            = 1000
)

// reservePorts picks free ports, keeping those that the guest had before if it can. Call release after the launch.
func (a *agent) reservePorts(ctx context.Context, count uint32, before []uint32) (ports []uint32, release func(), err error) {
	if count == 0 {
		return nil, func() {}, nil
	}
	a.launching.Lock()
	var taken []uint32
	runs, _ := a.keeper.Runs(living)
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
				return ports, a.launching.Unlock, nil
			}
		}
	}
	a.launching.Unlock()
	return nil, nil, errors.New("could not start: the member has no free port")
}

func bindable(ctx context.Context, port uint32) bool {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint(":", port))
	return err == nil && listener.Close() == nil
}
