package dashboard

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	linkLasts = 5 * time.Minute
	// signInLasts counts from its last use, so a page that is left open stays signed in.
	signInLasts = 7 * 24 * time.Hour
	// Past these, a user's own oldest link or sign-in goes. The leader bounds the users.
	passesPerUser = 16

	maxStreams, streamsPerUser = 512, 32
)

// person is a user between two revocations of their name.
type person struct {
	name        string
	revokedKeys uint32
}

func personOf(caller *pb.Caller) person { return person{caller.GetName(), caller.GetRevokedKeys()} }

type grant struct {
	person
	readOnly bool
}

type pass struct {
	grant
	expires time.Time
}

// passes are filed by a digest, so that the time of a look-up says nothing of their secrets.
type passes map[[sha256.Size]byte]*pass

func digest(secret string) [sha256.Size]byte { return sha256.Sum256([]byte(secret)) }

func (ps passes) add(secret string, p *pass) {
	var own []*pass
	for _, other := range ps {
		if other.name == p.name {
			own = append(own, other)
		}
	}
	if len(own) >= passesPerUser {
		oldest := slices.MinFunc(own, func(a, b *pass) int { return a.expires.Compare(b.expires) })
		maps.DeleteFunc(ps, func(_ [sha256.Size]byte, other *pass) bool { return other == oldest })
	}
	ps[digest(secret)] = p
}

// credentials are the two halves of a sign-in. A browser sends a cookie to every port of a host, and guests may listen on loopback,
// so the cookie alone is worth nothing. The key is in the page's own storage, which no other port can read.
type credentials struct{ cookie, key string }

func (c credentials) secret() string { return c.cookie + " " + c.key }

// signIns that can act live only in memory. An open page offers its credentials to whatever takes the port while the
// dashboard is away, and they must be worthless by then. Read-only ones are saved, since nobody attends a wall screen.
type signIns struct {
	now func() time.Time

	mu              sync.Mutex
	links, browsers passes
	streams         map[string]int
	allStreams      int
}

func newSignIns(now func() time.Time) *signIns {
	return &signIns{now: now, links: passes{}, browsers: passes{}, streams: map[string]int{}}
}

func (s *signIns) offer(g grant) (code string, expires *timestamppb.Timestamp) {
	s.mu.Lock()
	defer s.mu.Unlock()
	code, link := rand.Text(), &pass{g, s.now().Add(linkLasts)}
	s.links.add(code, link)
	return code, timestamppb.New(link.expires)
}

func (s *signIns) spend(code string) (c credentials, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	link := s.links[digest(code)]
	if delete(s.links, digest(code)); link == nil || s.now().After(link.expires) {
		return c, false
	}
	c = credentials{rand.Text(), rand.Text()}
	s.browsers.add(c.secret(), &pass{link.grant, s.now().Add(signInLasts)})
	return c, true
}

func (s *signIns) use(c credentials) (g grant, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.browsers[digest(c.secret())]
	if p == nil || s.now().After(p.expires) {
		return g, false
	}
	p.expires = s.now().Add(signInLasts)
	return p.grant, true
}

func (s *signIns) end(c credentials) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.browsers, digest(c.secret()))
}

func (s *signIns) dropLapsed() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, ps := range []passes{s.links, s.browsers} {
		maps.DeleteFunc(ps, func(_ [sha256.Size]byte, p *pass) bool { return s.now().After(p.expires) })
	}
}

// countStream holds a place for an open page until ctx ends.
func (s *signIns) countStream(ctx context.Context, user string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.streams[user] >= streamsPerUser || s.allStreams >= maxStreams {
		return fleet.Refuse(fleet.TryLater, "the dashboard has as many pages open as it allows, %d for one user and %d in all; close some", streamsPerUser, maxStreams)
	}
	s.streams[user]++
	s.allStreams++
	context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.allStreams--
		if s.streams[user]--; s.streams[user] == 0 {
			delete(s.streams, user)
		}
	})
	return nil
}
