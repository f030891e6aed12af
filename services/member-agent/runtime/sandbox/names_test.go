//go:build linux

package sandbox

import "testing"

func TestTheMachinesNameIsAnAddressThatTheGuestHas(t *testing.T) {
	for _, c := range []struct{ hosts, rank, want string }{
		{"127.0.1.1 lab1\n", "", "127.0.1.1 lab1\n"},
		{"127.0.0.1 localhost # lab1\n", "", "192.0.0.2 lab1\n127.0.0.1 localhost # lab1\n"},
		{"203.0.113.7 lab1.example.org LAB1\n", "", "192.0.0.2 lab1.example.org LAB1\n"},
		{"127.0.1.1 lab1\n::1 localhost lab1\n", "203.0.113.7", "203.0.113.7 lab1\n::1 localhost\n"},
	} {
		if got := ownHosts(c.hosts, "lab1", c.rank); got != c.want {
			t.Errorf("%q gave %q, want %q", c.hosts, got, c.want)
		}
	}
}
