package sched

import (
	"fmt"
	"strings"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Refusal is why a member cannot take a unit.
type Refusal struct {
	// Kind is a few words by which refusals are counted, such as "short of memory".
	Kind string
	// Detail reads after the member's name.
	Detail string
	// Remedy is what would lift it.
	Remedy string
	// Distance is the part of some resource that is lacking, or 1 for anything else that may pass, or 2 for what will not.
	Distance float64
}

// Short reports whether all that a member lacks is room, which comes when other work ends.
func (r *Refusal) Short() bool { return strings.HasPrefix(r.Kind, "short of ") }

func forNow(kind, detail, remedy string) *Refusal { return &Refusal{kind, detail, remedy, 1} }

func never(kind, detail, remedy string) *Refusal { return &Refusal{kind, detail, remedy, 2} }

func tooSmall(resource, has, wanted string) *Refusal {
	return never("too small", fmt.Sprintf("has only %s in all, and needs.%s is %s", has, resource, wanted), "lower needs."+resource)
}

func short(m *pb.Member, resource, has, wanted string, met float64) *Refusal {
	return &Refusal{
		"short of " + resource, "is short of " + resource + ": " + has + ", " + wanted + " needed",
		"free " + resource + " on " + m.GetName() + ", or lower needs." + resource, 1 - met,
	}
}

func shortOfBytes(m *pb.Member, resource, how string, has, wanted uint64) *Refusal {
	return short(m, resource, units.Size(has)+" "+how, units.Size(wanted), float64(has)/float64(wanted))
}
