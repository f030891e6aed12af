package tunnel

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/sublet/sublet/internal/bustest"
	"github.com/sublet/sublet/internal/core/fleet"
)

type rig struct {
	bustest.Bus
	t            *testing.T
	user, member *nats.Conn
	// served gives the member's end of each tunnel, which stays open until the test closes it.
	served chan *Conn
	stop   context.CancelFunc
}

func newRig(t *testing.T) rig {
	t.Parallel()
	b := bustest.Start(t)
	ctx, stop := context.WithCancel(t.Context())
	r := rig{b, t, b.Connect(fleet.Admin).Conn(), b.Connect("m1").Conn(), make(chan *Conn, toGuests.maxOpen), stop}
	ended := make(chan error, 1)
	go func() {
		ended <- Serve(ctx, r.member, "m1", func(c *Conn, _ string, request []byte) error {
			if len(request) > 0 {
				return fleet.Refuse(fleet.Forbidden, "not %s", request)
			}
			r.served <- c
			err := c.Accept()
			<-c.Context().Done()
			return err
		})
	}()
	t.Cleanup(func() { stop(); b.Must(<-ended) })
	r.await("the member to listen", func() bool {
		_, err := r.dial("yet")
		return !errors.Is(err, nats.ErrNoResponders)
	})
	return r
}

func (r rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (r rig) dial(request string) (*Conn, error) {
	return Dial(r.t.Context(), r.user, fleet.Admin, "m1", []byte(request))
}

func (r rig) pair() (user, member *Conn) {
	user, err := r.dial("")
	r.Must(err)
	return user, <-r.served
}

func receiveAll(c *Conn) (all []byte, end error) {
	for {
		_, data, err := c.Receive()
		if all = append(all, data...); err != nil {
			return all, err
		}
	}
}

func wantEnd(t *testing.T, c *Conn, data, why string) {
	t.Helper()
	if got, err := receiveAll(c); string(got) != data || !strings.Contains(err.Error(), why) {
		t.Errorf("got %.40q and %q, want %.40q and %q", got, err, data, why)
	}
}

func TestASlowReaderHoldsBackOnlyItsOwnSender(t *testing.T) {
	r := newRig(t)
	user, member := r.pair()
	var data []byte
	for i := 0; len(data) < 8*toGuests.window; i++ {
		data = strconv.AppendInt(data, int64(i), 36)
	}
	go func() { user.Close(user.SendAll(Data, bytes.NewReader(data))) }()
	r.await("the window to fill", func() bool {
		user.mu.Lock()
		defer user.mu.Unlock()
		return !user.window.admits(leastWindow)
	})

	user.Note([]byte("note"))
	if note := <-member.Notes(); string(note) != "note" {
		t.Errorf("the note is %q", note)
	}
	otherUser, otherMember := r.pair()
	otherMember.Close(otherMember.Send(Data, []byte("other")))
	wantEnd(t, otherUser, "other", "EOF")
	wantEnd(t, member, string(data), "EOF")
}

func TestALostFrameIsAnError(t *testing.T) {
	r := newRig(t)
	for name, next := range map[string]func(*Conn){
		"frame": func(c *Conn) { _ = c.Send(Data, []byte("after")) },
		"close": func(c *Conn) { c.Close(nil) },
		"ping":  func(*Conn) {},
	} {
		t.Run(name, func(t *testing.T) {
			user, member := r.pair()
			r.Must(user.Send(Data, []byte("before")))
			user.sending.Lock()
			user.sent++
			user.sending.Unlock()
			next(user)
			wantEnd(t, member, "before", "lost some")
		})
	}
}

func TestASenderThatIgnoresTheWindowIsCutOff(t *testing.T) {
	r := newRig(t)
	user, member := r.pair()
	for range toGuests.window/MaxFrame + 1 {
		r.Must(user.publish(opFrame, Data, bytes.Repeat([]byte("x"), MaxFrame)))
	}
	wantEnd(t, user, "", "more than there is room for")
	wantEnd(t, member, strings.Repeat("x", toGuests.window), "more than there is room for")
}

func TestSilenceEndsATunnelAndIdlenessDoesNot(t *testing.T) {
	r := newRig(t)
	idleUser, idleMember := r.pair()
	r.user = r.Connect(fleet.Admin).Conn()
	_, member := r.pair()
	r.user.Close()
	wantEnd(t, member, "", "nothing has come from admin")
	idleUser.Close(idleUser.Send(Data, []byte("still here")))
	wantEnd(t, idleMember, "still here", "EOF")
}

func TestRefusalsAndBounds(t *testing.T) {
	r := newRig(t)
	if _, err := r.dial("you"); fleet.CodeOf(err) != fleet.Forbidden || err.Error() != "not you" {
		t.Errorf("a refusal came as %v", err)
	}
	if _, err := Dial(t.Context(), r.user, fleet.Admin, "m2", nil); !errors.Is(err, nats.ErrNoResponders) {
		t.Errorf("an absent member gave %v", err)
	}
	var open []*Conn
	r.await("a caller's share to be taken", func() bool {
		if c, err := r.dial(""); err == nil {
			open = append(open, c)
		}
		return len(open) == toGuests.maxPerCaller
	})
	if _, err := r.dial(""); fleet.CodeOf(err) != fleet.TryLater {
		t.Errorf("one tunnel too many gave %v", err)
	}
	open[0].Close(nil)
	r.await("its place to be free", func() bool { _, err := r.dial(""); return err == nil })
	r.stop()
	wantEnd(t, open[1], "", "was stopped")
}

func TestASpliceThatIsCutShortResets(t *testing.T) {
	r := newRig(t)
	user, member := r.pair()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	r.Must(err)
	defer func() { _ = listener.Close() }()
	program, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	r.Must(err)
	defer func() { _ = program.Close() }()
	tcp, err := listener.AcceptTCP()
	r.Must(err)

	r.Must(member.Send(Data, []byte("half")))
	member.Close(errors.New("gone"))
	if err := Splice(user, tcp); err == nil {
		t.Error("the splice ended in good order")
	}
	if got, err := io.ReadAll(program); err == nil {
		t.Errorf("%q passed for whole", got)
	}
}
