//go:build linux

package network

import (
	"slices"
	"strings"
	"testing"
)

// meeting has rank 1 listen on a port of the kernel's choice and tell rank 0, which calls there once, as gloo does.
const meeting = `
import os, socket, time
master = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if os.environ["RANK"] == "0":
    host, port = socket.create_server(master).accept()[0].makefile().read().split()
    socket.create_connection((host, int(port))).sendall(b"hello")
else:
    while (line := socket.socket()).connect_ex(master):
        time.sleep(0.05)
    server = socket.create_server((line.getsockname()[0], 0))
    line.sendall(("%s %d" % server.getsockname()).encode())
    line.close()
    print("rank 0 says", server.accept()[0].makefile().read())
`

func TestRanksMeetAcrossMachinesWhetherConfinedOrNot(t *testing.T) {
	t.Parallel()
	need(t, "ip", "/usr/bin/python3")
	hub, far := newMachine(t), newMachine(t)
	hub.isolate("--net")
	far.enter = hub.enter
	hub.ip("link add link0 type veth peer name link1 netns "+far.isolate("--net"),
		"link set lo up", "address add 198.51.100.1/24 dev link0", "link set link0 up")
	far.ip("link set lo up", "address add 198.51.100.2/24 dev link1", "link set link1 up")
	alice := newMachine(t)
	hub.enter, far.enter = slices.Concat(hub.enter, asUser), slices.Concat(far.enter, asUser)
	alice.enter = hub.enter

	hub.up("--advertise", "198.51.100.1")
	alice.run("login", hub.invite("user", "alice"))
	near := newMachine(t)
	near.enter = hub.enter
	near.serve("join", hub.invite("member", "near"), "--label", "address=198.51.100.1")
	far.serve("join", hub.invite("member", "far"), "--owner", "admin")
	// Alice is confined on both, and the admin on one.
	for _, user := range []*machine{alice, hub} {
		said := user.run("run", "--no-ship", "--members", "2", "--time", "1m", "--", "/usr/bin/python3", "-c", meeting)
		if !strings.Contains(said, "rank 0 says hello") {
			t.Errorf("it printed %q", said)
		}
	}
}
