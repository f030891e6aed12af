package spec

import (
	"maps"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *reader) pool(v value, def *Definition, known keys) {
	p := &pb.Pool{}
	def.Pool = p
	// A pool's labels are those that jobs ask for, and the rest of these say how work is moved, which a runner never is.
	for _, key := range []string{"migrate", "exclusive", "snapshot_every", "reform"} {
		delete(known, key)
	}
	maps.Copy(known, keys{
		"repository":     scalar(r, &p.Repository, word),
		"labels":         r.list(&p.Labels),
		"warm":           scalar(r, &p.Warm, Whole),
		"max":            scalar(r, &p.Max, Whole),
		"credential":     scalar(r, &p.Credential, word),
		"webhook_secret": scalar(r, &p.WebhookSecret, word),
		"api_url":        scalar(r, &p.ApiUrl, word),
		"allow_public":   scalar(r, &p.AllowPublic, truth),
		"runner_group":   scalar(r, &p.RunnerGroup, Whole),
		"forecast":       func(v value) { p.Forecast = new(bool); scalar(r, p.Forecast, truth)(v) },
		"hours": func(v value) {
			for _, pair := range r.pairs(v, `{"08:00-19:00": 2}`, 0) {
				at := &pb.WarmHours{Hours: pair.name}
				scalar(r, &at.Warm, Whole)(pair.value)
				p.Hours = append(p.Hours, at)
			}
		},
	})
	r.read(v, "", known)
}
