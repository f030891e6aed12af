package forecast

import (
	"strings"
	"testing"
	"time"
)

// officeDays has pushes of six jobs, every 40 minutes from 9 to 17 on each earlier weekday. Today is a Friday.
func officeDays(days int) (history []Job) {
	for day := range days {
		start := at("09:00:00").AddDate(0, 0, -day-1)
		for push := 0; push < 12 && start.Weekday()%6 != 0; push++ {
			when := start.Add(time.Duration(push) * 40 * time.Minute)
			for range 6 {
				history = append(history, job(when.Unix(), 1, 0, when))
			}
		}
	}
	return history
}

func TestRunnersGoWhereJobsAreLikelyOnceThereIsEnoughHistory(t *testing.T) {
	pool, noon := cpu, at("12:00:00")
	pool.Warm = 4
	m := learned(both, officeDays(13))
	m.See(taken(1, 1, at("11:25:00")))
	if got := m.Target(pool, noon); got.Runners != 6 || !strings.HasPrefix(got.Reason, "6, since at times like this") ||
		!got.Until.Equal(at("12:25:00")) {
		t.Errorf("at noon it is %+v", got)
	}
	saturday := noon.AddDate(0, 0, 1)
	if got := m.Target(pool, saturday); got.Runners != 0 || !strings.Contains(got.Reason, "likelier times") {
		t.Errorf("on Saturday it is %+v", got)
	}
	for want, change := range map[int]func(*Pool){
		5: func(p *Pool) { p.Max = 5 }, 4: func(p *Pool) { p.Exact = true }, 0: func(p *Pool) { p.Warm = 0 },
		3: func(p *Pool) { p.Warm, p.NoForecast = 3, true },
	} {
		other := pool
		change(&other)
		wantTarget(t, m, other, noon, want)
	}
	m.Learn(both, officeDays(2), noon)
	wantTarget(t, m, pool, noon, 4)
}
