package leader

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bus"
)

func TestAMemberThatFloodsKeepsOnePlaceInTheMailbox(t *testing.T) {
	var m mailbox
	put := func(member, text string, at time.Duration) *nats.Msg {
		return m.put(letter{&nats.Msg{Subject: bus.Beat(member), Data: []byte(text)}, at})
	}
	put("m1", "a", 1)
	put("m2", "b", 2)
	if old := put("m1", "c", 3); old == nil || string(old.Data) != "a" {
		t.Fatalf("replaced %v", old)
	}
	if lag := m.lag(10); lag != 9 {
		t.Errorf("m1 has waited for 9, not %d", lag)
	}
	read := ""
	for l, ok := m.take(); ok; l, ok = m.take() {
		read += string(l.Data)
	}
	if read != "cb" || m.lag(10) != 0 {
		t.Errorf("read %q, and the lag is %s", read, m.lag(10))
	}
}
