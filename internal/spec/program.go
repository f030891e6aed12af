package spec

import (
	"fmt"
	"strings"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func (r *reader) programKeys(def *Definition) table {
	p, ready := def.GetProgram(), &pb.Ready{}
	checks := table{
		{"port", aCount, pointer(r, &ready.Port, Whole),
			"The index of one of its ports, from 0, that must accept a connection."},
		{"command", someTexts, func(v value) { ready.Command = r.shellCommand(v) },
			"A shell line or a list that must exit with 0 within 10 s. It has a `/tmp` and process ids of " +
				"its own."},
	}
	return append(r.workKeys(def), table{
		{"replicas", either(aCount, oneOf("everywhere")), func(v value) { r.replicas(v, p) },
			"A number, by default 1, or `everywhere`. Replicas share a member only when no other fits."},
		r.nest("ready", "{port: 0}", checks,
			"When a replica counts as ready. "+
				"By default it must stay up for a second.").andThen(func() { def.Spec.Ready = ready }),
		{"colocate_with", aText, scalar(r, &p.ColocateWith, word),
			"Another program. Each replica stays beside that program's replica of the same index, shares its " +
				"network and moves with it."},
		{"lockstep", aTruth, scalar(r, &p.Lockstep, truth),
			"Makes the replicas a group, which starts and stops together. It cannot be changed later."},
		{"feeds", someTexts, r.list(&p.Feeds),
			"Programs on its member that it writes to. It stops before them, and starts once they are ready."},
	}...)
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
