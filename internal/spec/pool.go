package spec

import (
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *reader) poolKeys(def *Definition) table {
	p := &pb.Pool{}
	def.Pool = p
	// A pool's labels are those that jobs ask for, and the rest of these say how work is moved, which a runner never is.
	known := r.workKeys(def).without("labels", "command", "migrate", "exclusive", "snapshot_every", "reform")
	return append(known, table{
		{"repository", aText, scalar(r, &p.Repository, word),
			"`OWNER/REPOSITORY`, or an organisation. Of an organisation's repositories the first 100 are " +
				"polled, and the others need the webhook."},
		{"credential", aText, scalar(r, &p.Credential, word),
			"A secret that holds a token, or a GitHub App's id on one line and then its private key. It must " +
				"be able to manage runners, and to read and write Actions."},
		{"labels", someTexts, r.list(&p.Labels),
			"The runners' labels, by default `self-hosted`. A job goes to the pool with the fewest labels " +
				"that has all of the job's."},
		{"warm", aCount, scalar(r, &p.Warm, Whole),
			"How many runners wait while the repository is active, by default none. The forecast adjusts that."},
		{"max", aCount, scalar(r, &p.Max, Whole), "The most runners at once, by default 10."},
		{"hours", mapOf(aCount), func(v value) { p.Hours = r.warmHours(v) },
			"Replaces `warm` in some hours of the service's local time, as in `{\"08:00-19:00\": 2}`."},
		{"forecast", aTruth, pointer(r, &p.Forecast, truth),
			"Whether to warm runners for the jobs that runs in progress usually bring. It is on by default."},
		{"command", someTexts, func(v value) { def.Spec.Command = r.command(v) },
			"A runner of your own, which finds its configuration in `ACTIONS_RUNNER_INPUT_JITCONFIG`. By " +
				"default each member fetches GitHub's, and checks its checksum."},
		{"api_url", aText, scalar(r, &p.ApiUrl, word),
			"The API of a GitHub Enterprise server, such as `https://github.example.com/api/v3`. " +
				"Only an admin may name one that no admin's pool has."},
		{"runner_group", aCount, scalar(r, &p.RunnerGroup, Whole), "An organisation's runner group, by default 1."},
		{"webhook_secret", aText, scalar(r, &p.WebhookSecret, word), "The secret that signs the webhook's events."},
		{"allow_public", aTruth, scalar(r, &p.AllowPublic, truth),
			"Serves a public repository, whose pull requests anyone can open."},
	}...)
}

func (r *reader) warmHours(v value) (hours []*pb.WarmHours) {
	for _, pair := range r.pairs(v, `{"08:00-19:00": 2}`, 0) {
		at := &pb.WarmHours{Hours: pair.name}
		scalar(r, &at.Warm, Whole)(pair.value)
		hours = append(hours, at)
	}
	return hours
}
