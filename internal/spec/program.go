package spec

import (
	"fmt"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *reader) programKeys(def *Definition) keys {
	p, s := def.GetProgram(), def.GetSpec()
	return keys{
		"replicas": func(v value) { r.replicas(v, p) },
		"ready": func(v value) {
			s.Ready = &pb.Ready{}
			r.read(v, "{port: 0}", keys{
				"port":    func(v value) { s.Ready.Port = new(uint32); scalar(r, s.Ready.Port, Whole)(v) },
				"command": func(v value) { s.Ready.Command = r.shellCommand(v) },
			})
		},
		"colocate_with": scalar(r, &p.ColocateWith, word),
		"lockstep":      scalar(r, &p.Lockstep, truth),
		"feeds":         r.list(&p.Feeds),
	}
}

func (r *reader) replicas(v value, p *pb.Program) {
	const everywhere = "everywhere"
	scalar(r, &p.Replicas, func(text string) (*uint32, error) {
		if p.Everywhere = strings.EqualFold(text, everywhere); p.GetEverywhere() {
			return nil, nil
		}
		n, err := Whole(text)
		if err != nil {
			return nil, fmt.Errorf("%.80q is neither a whole number nor %s", text, everywhere)
		}
		return &n, nil
	})(v)
}
