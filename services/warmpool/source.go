package warmpool

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/sublet/sublet/internal/forecast"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/warmpool/actions"
)

const (
	// The forecast is learned anew this soon after a job, and this often regardless.
	learnAfter, learnEvery = time.Second, 5 * time.Minute
)

// sourceKey has the keyspace and the secret so that nobody sees, or is stopped by, what another's credential gives.
type sourceKey struct {
	url, name, keyspace, secret string
	group                       uint32
}

// source is a repository or an organisation, with all that its pools share: its jobs and their forecast.
type source struct {
	key   sourceKey
	pools []*pool
	// alive ends with the last of its pools.
	alive  context.Context
	cancel context.CancelFunc

	// credential is what client was made from, or the leader's reason for giving none. With no client, err says why.
	credential string
	client     *actions.Client
	access     actions.Access
	// err is why the last poll failed. While there is one, nothing is started.
	err error

	webhookAt time.Time

	jobs      ledger
	model     forecast.Model
	profiles  []forecast.Pool
	learnedAt time.Time
	unlearned bool

	polls     polls
	history   history
	reruns    reruns
	downloads downloads
}

func (s *service) sourceFor(entry *pb.PoolEntry, credential string) *source {
	p := entry.GetPool()
	key := sourceKey{
		p.GetApiUrl(), strings.ToLower(p.GetRepository()), p.GetWork().GetKeyspace(), p.GetCredential(), p.GetRunnerGroup(),
	}
	src := s.sources[key]
	if src == nil {
		src = &source{key: key, jobs: newLedger()}
		src.alive, src.cancel = context.WithCancel(context.Background())
		s.sources[key] = src
	}
	if credential == src.credential && (src.client != nil || src.err != nil) {
		return src
	}
	src.credential, src.polls = credential, polls{}
	src.client, src.err = actions.New(actions.Target{
		URL: key.url, Name: p.GetRepository(), Group: key.group, Credential: credential, Secret: key.secret,
	}, &s.quotas)
	if credential == "" && entry.GetProblem() != "" {
		src.err = errors.New(entry.GetProblem())
	}
	if src.err != nil {
		src.client = nil
	}
	return src
}

func (src *source) setPools(pools []*pool) {
	var profiles []forecast.Pool
	for _, p := range pools {
		if !p.deleting() {
			profiles = append(profiles, p.profile())
		}
	}
	if src.pools = pools; reflect.DeepEqual(profiles, src.profiles) {
		return
	}
	// The runs in progress are filed by pool, and so have to be filed again.
	src.profiles, src.model = profiles, forecast.Model{}
	src.learn()
	for _, j := range src.jobs.all {
		src.forecastFrom(j)
	}
}

// follow starts whatever a source has due.
func (s *service) follow(ctx context.Context, src *source) {
	s.keepHistory(ctx, src)
	if src.client != nil {
		s.poll(ctx, src)
		s.rerun(ctx, src)
	}
	if since := time.Since(src.learnedAt); since >= learnEvery || src.unlearned && since >= learnAfter {
		src.learn()
	}
}

// asyncFor is async for calls that are of no use once the source has gone.
func (s *service) asyncFor(
	ctx context.Context, src *source, work func(ctx context.Context, client *actions.Client) (then func()),
) {
	client := src.client
	s.async(ctx, func() func() {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(src.alive, cancel)()
		return work(ctx, client)
	})
}

// see takes in sightings of jobs, from any quarter and in any order.
func (src *source) see(sightings ...actions.Job) {
	for _, sighting := range sightings {
		if !slices.Contains(src.access.Repositories, sighting.Repository) {
			continue
		}
		if j, news := src.jobs.see(sighting, time.Now()); news {
			src.unlearned = true
			src.history.changes++
			src.forecastFrom(j)
		}
	}
}

// forecastFrom leaves out old jobs, which the model would take for runs in progress until it next expires some.
func (src *source) forecastFrom(j *job) {
	if !j.Unneeded && time.Since(j.queuedAt) < forecast.ForgetAfter {
		src.model.See(j.row())
	}
}

func (src *source) learn() {
	now := time.Now()
	var rows []forecast.Job
	for _, j := range src.jobs.trim(now) {
		if !j.Unneeded {
			rows = append(rows, j.row())
		}
	}
	src.model.Learn(src.profiles, rows, now)
	src.learnedAt, src.unlearned = now, false
}

// queued counts the jobs that wait for one of a pool's runners.
func (src *source) queued(pool string) (n int) {
	for _, j := range src.jobs.open {
		// A job with no labels asks for a runner group by its name, which is not for us to guess at.
		if j.State != actions.Queued || len(j.Labels) == 0 || !slices.Contains(src.access.Repositories, j.Repository) {
			continue
		}
		if match, ok := forecast.Match(src.profiles, j.Repository, j.Labels); ok && match.Name == pool {
			n++
		}
	}
	return n
}

// broken reports trouble that waiting will not cure.
func (src *source) broken() bool { return src.err != nil && !actions.Transient(src.err) }
