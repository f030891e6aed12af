package pages

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const (
	cardsPerPage  = 48
	guestsPerCard = 6
	latestEvents  = 12
)

// standing is how a member is at a glance. Name is also its class in the style sheet.
type standing struct{ Name, Label string }

var (
	hosting  = standing{"lending", "Lending"}
	idle     = standing{"idle", "Idle"}
	busy     = standing{"busy", "Owner busy"}
	parked   = standing{"parked", "Guest parked"}
	cordoned = standing{"cordoned", "Cordoned"}
	down     = standing{"down", "Down"}

	standings = []standing{hosting, idle, busy, parked, cordoned, down}
)

func standingOf(m *pb.MemberView) standing {
	switch {
	case !viewer.IsUp(m):
		return down
	case m.GetParked() > 0:
		return parked
	case m.GetBusy() || fleet.Taken(m.GetName(), m.GetFacts()) != "":
		return busy
	case m.GetCordoned():
		return cordoned
	case m.GetGuests() > 0:
		return hosting
	}
	return idle
}

// meter is the owner's and the guests' shares of one resource.
type meter struct {
	Name, Detail, Note string
	Owner, Guests      float64
	// Taken marks a card that its owner has, and Unknown a member that has not reported.
	Taken, Unknown bool
}

// Both is where the guests' part of the bar ends.
func (m meter) Both() float64 { return m.Owner + m.Guests }

type card struct {
	*pb.MemberView
	Standing standing
	Note     string
	Meters   []meter
	Named    []viewer.Guest
	// Others counts the guests that are not named, being too many or in keyspaces that are not the viewer's.
	Others int
}

func cardOf(m *pb.MemberView, guests []viewer.Guest, most int) card {
	facts, load := m.GetFacts(), m.GetLoad()
	c := card{MemberView: m, Standing: standingOf(m), Note: noteOn(m), Named: guests[:min(len(guests), most)]}
	c.Others = max(int(m.GetGuests())-len(c.Named), 0)
	memory := load.GetMemoryTotalBytes()
	c.Meters = []meter{
		{
			Name: "CPU", Detail: units.Count(facts.GetCores(), "core"), Owner: clamp(load.GetCpuOwner()),
			Guests: clamp(load.GetCpuGuests()), Unknown: load == nil,
		},
		{
			Name: "Memory", Detail: units.Size(cmp.Or(memory, facts.GetMemoryBytes())), Owner: share(load.GetMemoryOwnerBytes(),
				memory), Guests: share(load.GetMemoryGuestsBytes(), memory), Unknown: load == nil,
		},
	}
	for _, gpu := range m.GetGpus() {
		c.Meters = append(c.Meters, meterOf(gpu))
	}
	return c
}

func meterOf(gpu *pb.GpuView) meter {
	load, model := gpu.GetLoad(), strings.TrimPrefix(strings.TrimPrefix(gpu.GetModel(), "NVIDIA "), "GeForce ")
	m := meter{
		Name: fmt.Sprint("GPU ", gpu.GetIndex()), Owner: clamp(load.GetOwnerShare()), Guests: clamp(load.GetGuestsShare()),
		Detail: model, Taken: gpu.GetOwnerHas(), Unknown: load == nil, Note: strings.TrimPrefix(gpu.GetBlocked(), "is "),
	}
	if users := gpu.GetUsers(); m.Note == "" && len(users) > 0 {
		m.Note = fmt.Sprintf("%s · %s of %s",
			strings.Join(users, ", "), units.Size(load.GetGuestsMemoryBytes()), units.Size(gpu.GetMemoryBytes()))
	}
	return m
}

func noteOn(m *pb.MemberView) string {
	switch facts := m.GetFacts(); {
	case m.GetRemoved():
		return "It has left the fleet."
	case !viewer.IsUp(m):
		return "Its agent has fallen silent."
	case facts.GetFault() != "":
		return "It cannot run guests: " + facts.GetFault()
	case facts.GetWithheld() != "":
		return "It " + facts.GetWithheld() + "."
	case m.GetDraining():
		return "It is drained."
	}
	return ""
}

type tally struct {
	standing
	Count int
}

type dot struct{ Name, Standing string }

type fleetPage struct {
	*Visit
	Status                    *pb.Status
	GPUs, GPUsLent, GPUsTaken int
	Waiting                   int
	Gained                    *pb.Gained
	Use                       useChart
	Tallies                   []tally
	// Dots stand for every member, once there are too many for a card each.
	Dots   []dot
	Cards  []card
	Pager  pager
	Events []*pb.Event
}

func (p *fleetPage) count(members []*pb.MemberView) {
	counts := map[standing]int{}
	for _, m := range members {
		s := standingOf(m)
		if counts[s]++; len(members) > cardsPerPage {
			p.Dots = append(p.Dots, dot{m.GetName(), s.Name})
		}
		for _, gpu := range m.GetGpus() {
			switch p.GPUs++; {
			case s == down:
			case gpu.GetOwnerHas() || m.GetFacts().GetWithheld() != "":
				p.GPUsTaken++
			case gpu.GetBookedBytes() > 0:
				p.GPUsLent++
			}
		}
	}
	for _, s := range standings {
		p.Tallies = append(p.Tallies, tally{s, counts[s]})
	}
}

// filtered keeps the members that the page's search and filter ask for.
func (v *Visit) filtered(members []*pb.MemberView) []*pb.MemberView {
	search, only := v.Query("q"), v.Query("only")
	return slices.DeleteFunc(slices.Clone(members), func(m *pb.MemberView) bool {
		return only != "" && standingOf(m).Name != only || search != "" && !matches(search, keywords(m)...)
	})
}

func keywords(m *pb.MemberView) []string {
	texts := []string{m.GetName(), m.GetFacts().GetOwner()}
	for key, value := range m.GetFacts().GetLabels() {
		texts = append(texts, key+"="+value)
	}
	for _, gpu := range m.GetGpus() {
		texts = append(texts, gpu.GetModel())
	}
	return texts
}

// addExtras leaves to a later frame whatever is slow to come.
func (p *fleetPage) addExtras(ctx context.Context) (work []*pb.WorkView) {
	ctx, cancel := context.WithTimeout(ctx, viewer.BriefWait)
	defer cancel()
	work, _ = p.Own.PresentWork(ctx)
	queue, _ := viewer.Ask(ctx, p.Own, "queue", p.Own.Queue)
	p.Waiting, p.Gained, p.Use = len(queue.GetTasks())+int(queue.GetUnlisted()), p.gained(ctx), p.useOf(ctx, "")
	_ = p.Own.CatchUp(ctx, p.Shared)
	p.Events = p.Own.Activity.Latest(latestEvents)
	return work
}

func drawFleet(ctx context.Context, v *Visit) (Page, error) {
	p, work := &fleetPage{Visit: v}, make(chan []*pb.WorkView, 1)
	go func() { work <- p.addExtras(ctx) }()
	members, err := v.Shared.BriefMembers(ctx)
	if err != nil {
		return Page{}, err
	}
	if p.Status, err = viewer.Ask(ctx, v.Shared, "status", v.Shared.Status); err != nil {
		return Page{}, err
	}
	p.count(members)
	members, p.Pager = paged(v, v.filtered(members), cardsPerPage)
	if members, err = v.Shared.InFull(ctx, members); err != nil {
		return Page{}, err
	}
	guests := viewer.GuestsByMember(<-work)
	for _, m := range members {
		p.Cards = append(p.Cards, cardOf(m, guests[m.GetName()], guestsPerCard))
	}
	return Page{"Fleet", "fleet", p}, nil
}
