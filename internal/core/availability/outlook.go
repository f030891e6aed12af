package availability

import (
	"time"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	hoursInWeek = 7 * 24
	// Visits are learned from for four weeks, and not at all in a member's first hour, when it is being set up.
	rememberedMinutes, leastWatched = 4 * hoursInWeek * 60, time.Hour
	// priorHours is how many free hours a coarser rate counts for, where a finer one is learned.
	priorHours = 2
)

// Outlook says how often owners are expected to come. It is not safe for concurrent use.
type Outlook struct {
	now *time.Time
	// learned is by member and then by card, as of learnedIn, which is an hour of Unix time.
	learned   map[string]map[string]*week
	learnedIn uint32
}

// NewOutlook reads the time from now whenever it is asked.
func NewOutlook(now *time.Time) *Outlook {
	return &Outlook{now: now, learned: map[string]map[string]*week{}}
}

// Visits is how often the owner is expected to take a member back, or one of so many of its cards, within length from
// now. It is 0 where nothing is known.
func (o *Outlook) Visits(m *pb.Member, gpus int, length time.Duration) float64 {
	if o == nil || len(m.GetVisits()) == 0 || o.now.Sub(m.GetWatchedSince().AsTime()) < leastWatched {
		return 0
	}
	weeks, from := o.weeksOf(m), float64(minuteOf(*o.now)%(hoursInWeek*60))/60
	whole := weeks[""].between(from, from+length.Hours())
	if gpus == 0 {
		return whole
	}
	var sum, cards float64
	for _, card := range m.GetFacts().GetGpus() {
		if card.GetBlocked() == "" {
			sum, cards = sum+weeks[card.GetUuid()].between(from, from+length.Hours()), cards+1
		}
	}
	// An owner who takes a card mostly takes the machine with it, so the two do not add up.
	return max(whole, float64(gpus)*sum/max(cards, 1))
}

func (o *Outlook) weeksOf(m *pb.Member) map[string]*week {
	now := minuteOf(*o.now)
	if now/60 != o.learnedIn {
		o.learnedIn = now / 60
		clear(o.learned)
	}
	weeks := o.learned[m.GetName()]
	if weeks == nil {
		weeks = map[string]*week{}
		for _, v := range m.GetVisits() {
			since := max(minuteOf(m.GetWatchedSince().AsTime()), v.GetKnownFrom(), now-min(now, rememberedMinutes))
			weeks[v.GetGpu()] = learn(v.GetMinutes(), since, now)
		}
		o.learned[m.GetName()] = weeks
	}
	return weeks
}

// week has the visits that are expected before each of its hours. Like Unix time it begins on a Thursday, in UTC.
type week [hoursInWeek + 1]float32

func (w *week) between(from, to float64) float64 {
	if w == nil {
		return 0
	}
	before := func(at float64) float64 {
		weeks, hour := int(at)/hoursInWeek, int(at)%hoursInWeek
		within := (at - float64(int(at))) * float64(w[hour+1]-w[hour])
		return float64(weeks)*float64(w[hoursInWeek]) + float64(w[hour]) + within
	}
	return before(to) - before(from)
}

// evidence is how many visits began in how many free hours.
type evidence struct{ visits, hours float64 }

func (e *evidence) add(other evidence) {
	e.visits, e.hours = e.visits+other.visits, e.hours+other.hours
}

func (e evidence) refine(coarser float64) float64 {
	return (e.visits + priorHours*coarser) / (e.hours + priorHours)
}

// learn goes from the member's rate at any time, by its rate at that hour of the day and on that kind of day, to the
// one for each hour of the week. So a day's watching already tells a quiet member from a busy one, and weeks of it
// find the days on which a part-timer stays away.
func learn(minutes []uint32, since, now uint32) *week {
	var byHour [hoursInWeek]evidence
	free := func(from, to uint32) {
		for from, to = max(from, since), min(to, now); from < to; from = (from/60 + 1) * 60 {
			byHour[from/60%hoursInWeek].hours += float64(min(to, (from/60+1)*60)-from) / 60
		}
	}
	for i := 0; i <= len(minutes); i += 2 {
		from, to := since, now
		if i > 0 {
			from = minutes[i-1]
		}
		if i < len(minutes) {
			// A member that was taken when it was first seen was not seen to be taken back.
			if to = minutes[i]; to > since {
				byHour[to/60%hoursInWeek].visits++
			}
		}
		free(from, to)
	}

	var all evidence
	var daily [24]evidence
	var kinds [2][24]evidence
	for hour, e := range byHour {
		all.add(e)
		daily[hour%24].add(e)
		kinds[kindOfDay(hour)][hour%24].add(e)
	}
	var w week
	for hour, e := range byHour {
		rate := daily[hour%24].refine(all.refine(0))
		rate = kinds[kindOfDay(hour)][hour%24].refine(rate)
		w[hour+1] = w[hour] + float32(e.refine(rate))
	}
	return &w
}

// kindOfDay is 1 at the weekend, and otherwise 0.
func kindOfDay(hour int) int {
	if day := time.Weekday((hour/24 + int(time.Thursday)) % 7); day == time.Saturday || day == time.Sunday {
		return 1
	}
	return 0
}
