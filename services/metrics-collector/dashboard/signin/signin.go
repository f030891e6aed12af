// Package signin keeps the dashboard's one-time links, and the browsers that have signed in with them.
package signin

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"log/slog"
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
	sessionsPerUser = 16

	maxStreams = 512
	// StreamsPerUser bounds the pages that one user has open.
	StreamsPerUser = 32
)

// Person is a user between two revocations of their name.
type Person struct {
	Name        string
	revokedKeys uint32
}

// PersonOf is who the leader takes a caller for now.
func PersonOf(caller *pb.Caller) Person { return Person{caller.GetName(), caller.GetRevokedKeys()} }

// Grant is what a link or a sign-in allows.
type Grant struct {
	Person
	// Only what is ReadOnly may be Lasting, and so outlast a restart.
	ReadOnly, Lasting bool
}

type session struct {
	Grant
	expires time.Time
}

// sessions are filed by a digest, so that the time of a look-up says nothing of their secrets.
type sessions map[[sha256.Size]byte]*session

func digest(secret string) [sha256.Size]byte { return sha256.Sum256([]byte(secret)) }

func (ps sessions) add(secret string, p *session) {
	var own []*session
	for _, other := range ps {
		if other.Name == p.Name {
			own = append(own, other)
		}
	}
	if len(own) >= sessionsPerUser {
		oldest := slices.MinFunc(own, func(a, b *session) int { return a.expires.Compare(b.expires) })
		maps.DeleteFunc(ps, func(_ [sha256.Size]byte, other *session) bool { return other == oldest })
	}
	ps[digest(secret)] = p
}

// Credentials are the two halves of a sign-in. A browser sends a cookie to every port of a host,
// and guests may listen on loopback, so the cookie alone is worth nothing.
// The key is in the page's own storage, which no other port can read.
type Credentials struct{ Cookie, Key string }

func (c Credentials) secret() string { return c.Cookie + " " + c.Key }

// Store keeps sign-ins only in memory. An open page offers its credentials to whatever takes the port while the
// dashboard is away, and they must be worthless by then.
// The exception is a read-only one whose user has asked for it to last, since nobody attends a wall screen.
type Store struct {
	// file is where the lasting ones are saved, with the url at which their browsers look. With none, they are not.
	file, url string
	log       *slog.Logger
	saving    sync.Mutex

	mu              sync.Mutex
	links, browsers sessions
	streams         map[string]int
	allStreams      int
}

// NewCode makes the secret of a link.
func (s *Store) NewCode(g Grant) (code string, expires *timestamppb.Timestamp) {
	s.mu.Lock()
	defer s.mu.Unlock()
	code, link := rand.Text(), &session{g, time.Now().Add(linkLasts)}
	s.links.add(code, link)
	return code, timestamppb.New(link.expires)
}

// Redeem signs one browser in with a code.
func (s *Store) Redeem(code string) (c Credentials, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	link := s.links[digest(code)]
	if delete(s.links, digest(code)); link == nil || time.Now().After(link.expires) {
		return c, false
	}
	c = Credentials{rand.Text(), rand.Text()}
	s.browsers.add(c.secret(), &session{link.Grant, time.Now().Add(signInLasts)})
	return c, true
}

// Check finds a sign-in, and extends it.
func (s *Store) Check(c Credentials) (g Grant, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.browsers[digest(c.secret())]
	if p == nil || time.Now().After(p.expires) {
		return g, false
	}
	p.expires = time.Now().Add(signInLasts)
	return p.Grant, true
}

// End signs a browser out.
func (s *Store) End(c Credentials) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.browsers, digest(c.secret()))
}

// DropExpired forgets the links and sign-ins that no longer work.
func (s *Store) DropExpired() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, ps := range []sessions{s.links, s.browsers} {
		maps.DeleteFunc(ps, func(_ [sha256.Size]byte, p *session) bool { return time.Now().After(p.expires) })
	}
}

// CountStream holds a place for an open page until ctx ends.
func (s *Store) CountStream(ctx context.Context, user string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.streams[user] >= StreamsPerUser || s.allStreams >= maxStreams {
		return fleet.Refuse(fleet.TryLater, "the dashboard has as many pages open as it allows, "+
			"%d for one user and %d in all; close some", StreamsPerUser, maxStreams)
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
