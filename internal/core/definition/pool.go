package definition

import (
	"cmp"
	"slices"
	"strings"
	"unicode"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Limits on pools.
const (
	MaxPools = 100
	// MaxRunners counts a fleet's, those that have ended and are not yet forgotten included.
	MaxRunners        = 1000
	defaultMaxRunners = 10
	maxRunnerLabels   = 32
	maxPoolName       = 48
)

var repositoryPart = fleet.Bounded(`^[A-Za-z0-9_.-]*[A-Za-z0-9_-][A-Za-z0-9_.-]*$`, 1, 100)

// completePool checks the pool's runners as the task that each of them will be.
func completePool(def *pb.Definition) (*pb.Definition, error) {
	pool, spec := proto.CloneOf(def.GetPool()), proto.CloneOf(cmp.Or(def.GetSpec(), &pb.Spec{}))
	pool.Repository = strings.TrimSuffix(
		strings.Trim(strings.TrimPrefix(pool.GetRepository(), "https://github.com/"), "/"), ".git")
	pool.Max, pool.Forecast =
		cmp.Or(pool.GetMax(), max(defaultMaxRunners, pool.GetWarm())), new(pool.Forecast == nil || pool.GetForecast())
	if len(pool.GetLabels()) == 0 {
		pool.Labels = []string{"self-hosted"}
	}
	own := len(spec.GetCommand()) > 0
	switch name := def.GetProgram().GetName(); {
	case name == "" || len(name) > maxPoolName:
		return nil, wrong("name", "every pool needs one, of up to %d letters", maxPoolName)
	case !own && len(spec.GetSetup()) > 0:
		return nil, wrong("setup", "goes with a command of your own; without one, the setup fetches GitHub's runner")
	case spec.GetMigrate() != pb.Migrate_MIGRATE_UNSPECIFIED || def.GetProgram().GetLockstep():
		return nil, wrong("migrate", "a runner never moves; leave that out")
	case def.GetProgram().GetColocateWith() != "":
		return nil, wrong("colocate_with", "a runner has a network of its own; leave that out")
	case !own:
		spec.Command = []string{"./run.sh"}
	}
	runner, err := completeTask(&pb.Definition{
		Program: def.GetProgram(), Spec: spec, Recipe: &pb.Recipe{Idempotent: new(false)},
	})
	if err = cmp.Or(err, checkPool(pool, spec.GetSecrets())); err != nil {
		return nil, err
	}
	if pool.Work, pool.Spec = runner.GetProgram(), spec; !own {
		spec.Command = nil
	}
	spec.Needs, spec.Keyspace = runner.GetSpec().GetNeeds(), pool.GetWork().GetKeyspace()
	return &pb.Definition{Program: pool.GetWork(), Spec: spec, Pool: pool}, nil
}

func checkPool(p *pb.Pool, secrets []string) error {
	parts := strings.Split(p.GetRepository(), "/")
	switch {
	case len(parts) > 2 || slices.ContainsFunc(parts, func(part string) bool { return !repositoryPart.MatchString(part) }):
		return wrong("repository", "%.80q is neither OWNER/REPOSITORY nor an organisation's name", p.GetRepository())
	case p.GetCredential() == "":
		return wrong("credential", "is missing; store a token with `sublet secret set NAME`, and give that name here")
	case CheckSecretName(p.GetCredential()) != nil || strings.HasPrefix(p.GetCredential(), "ghp_") ||
		strings.HasPrefix(p.GetCredential(), "github_pat_"):
		return wrong("credential", "must be the name of a secret, and never the token itself; "+
			"store that with `sublet secret set NAME`")
	case p.GetWebhookSecret() != "" && CheckSecretName(p.GetWebhookSecret()) != nil:
		return wrong("webhook_secret", "must be the name of a secret; store it with `sublet secret set NAME`")
	case slices.Contains(secrets, p.GetCredential()) || slices.Contains(secrets, p.GetWebhookSecret()):
		return wrong("secrets", "would give every job the pool's own credential or webhook secret; "+
			"store another for the jobs")
	case !apiURL.MatchString(p.GetApiUrl()):
		return wrong("api_url", "is not an https address such as https://github.example.com/api/v3")
	case p.GetRunnerGroup() != 0 && len(parts) == 2:
		return wrong("runner_group", "is for an organisation's pool, and %s is a repository; leave it out", p.GetRepository())
	case p.GetMax() > MaxRunners:
		return wrong("max", "%d is more than the limit of %d", p.GetMax(), MaxRunners)
	case p.GetWarm() > p.GetMax():
		return wrong("warm", "%d is more than max, which is %d", p.GetWarm(), p.GetMax())
	case len(p.GetLabels()) > maxRunnerLabels || len(p.GetHours()) > maxTerms:
		return wrong("labels", "or hours has more than %d entries", maxRunnerLabels)
	}
	for _, label := range p.GetLabels() {
		if label == "" || len(label) > fleet.MaxLabelLength ||
			strings.ContainsFunc(label, func(r rune) bool { return r == ',' || unicode.IsControl(r) }) {
			return wrong("labels", "%.80q is not a label; write a list such as [self-hosted, gpu]", label)
		}
	}
	for _, at := range p.GetHours() {
		if hours, err := units.ParseHours(at.GetHours()); err != nil || len(hours) == 0 || at.GetWarm() > p.GetMax() {
			return wrong("hours", "%.80q: %d is not a range and a count up to max; write one such as {08:00-19:00: 2}",
				at.GetHours(), at.GetWarm())
		}
	}
	return nil
}

// apiURL keeps a token from crossing a network in the clear.
var apiURL = fleet.Bounded(
	`^(|https://[^/@?#\s]+(/\S*)?|http://(localhost|127\.[0-9]+\.[0-9]+\.[0-9]+|\[::1\])(:[0-9]+)?(/\S*)?)$`, 0,
	maxConstraintBytes)
