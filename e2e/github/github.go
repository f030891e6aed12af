//go:build linux

// Package github stands in for the parts of GitHub Actions that pools use.
// It is written from the REST API's description and shares no code with the service.
// The runners' own protocol is not GitHub's: it has just enough to route a job to a process.
//
// Paths and fields follow go-github and Octokit's webhook schemas. These come from other projects' code and reports,
// and not from GitHub's docs: 409 for a name in use, 422 for removing a busy runner, and 403 for a re-run while the run
// goes on. These are not confirmed: that a repository's runners are in group 1 and get no default labels, and that a
// job which is carried into a new attempt keeps its runner's name and its times.
package github

import (
	"crypto/rsa"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// The one personal token that works, and the one App.
const (
	Token = "stand-in-token-4711"
	AppID = "1234"
)

// Options are fixed when the stand-in starts.
type Options struct {
	// PageSize, if not 0, is the most that a page holds, whatever was asked for.
	PageSize int
	// Disorder has webhook events come late, twice and out of order.
	Disorder bool
	AppKey   *rsa.PublicKey
}

// Fault is an answer given in place of the API's.
type Fault struct {
	Status  int
	Message string
	Header  map[string]string
}

// Counts are what the stand-in has seen.
type Counts struct {
	Requests, NotModified, LaterPages, Faults int
	// Processes are the runners that are connected now, registered or not.
	Processes int
	// Abandoned runners went away while a job could still have been given to them.
	Abandoned         int
	Downloads, Reruns int
	RefusedAsBusy     int
}

// Server is the stand-in.
type Server struct {
	// API is the api_url for pools. It has a path, as an Enterprise Server's does.
	API string

	options Options
	http    *httptest.Server
	closed  chan struct{}
	senders sync.WaitGroup
	// revocations counts how often the App's tokens have been ended.
	revocations atomic.Int64

	mu sync.Mutex
	// public has every repository.
	public       map[string]bool
	publicGroups bool
	runs         []*run
	runners      []*runner
	configs      []string
	lastID       int64
	fault        *Fault
	used         int
	reset        time.Time
	counts       Counts
	hook, secret string
	archive      []byte
	checksum     string
}

// Start serves until the test ends, with these private repositories.
func Start(t testing.TB, options Options, repositories ...string) *Server {
	s := &Server{
		options: options, closed: make(chan struct{}), public: map[string]bool{}, lastID: 1000,
		reset: time.Now().Add(time.Hour),
	}
	for _, name := range repositories {
		s.public[name] = false
	}
	mux := http.NewServeMux()
	restAPI{s}.mount(mux)
	mux.HandleFunc("POST /runner/listen", s.listen)
	mux.HandleFunc("POST /runner/work", s.work)
	mux.HandleFunc("GET /releases/runner.tar.gz", s.download)
	s.http = httptest.NewServer(mux)
	s.API = s.http.URL + apiPath
	t.Cleanup(func() {
		s.locked(func() { s.hook = "" })
		close(s.closed)
		s.http.Close()
		s.senders.Wait()
	})
	return s
}

func (s *Server) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

func (s *Server) newID() int64 {
	s.lastID++
	return s.lastID
}

// SetPublic makes a repository public or private.
func (s *Server) SetPublic(repository string, public bool) {
	s.locked(func() { s.public[repository] = public })
}

// AdmitPublic says whether organisations' runner groups admit public repositories.
func (s *Server) AdmitPublic(admit bool) { s.locked(func() { s.publicGroups = admit }) }

// Fail has every call of the API fail, until it is given nil. Runners and webhooks carry on.
func (s *Server) Fail(fault *Fault) { s.locked(func() { s.fault = fault }) }

// Counts returns what has been seen so far.
func (s *Server) Counts() (counts Counts) {
	s.locked(func() { counts = s.counts })
	return counts
}

// Configs returns every just-in-time configuration that was given out.
func (s *Server) Configs() (configs []string) {
	s.locked(func() { configs = slices.Clone(s.configs) })
	return configs
}

// Port is the one on loopback that a member has to share for its runners to reach the server.
func (s *Server) Port() string { return fmt.Sprint(s.http.Listener.Addr().(*net.TCPAddr).Port) }
