package owners

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestTasksKeepAwayFromOwnersWhoKeepComingBack(t *testing.T) {
	// Half of the owners take their members for a quarter of every hour.
	trace := "name"
	for quarter := range 4 * 24 {
		trace += fmt.Sprint(",", quarter*900)
	}
	trace += "\nrestless" + strings.Repeat(",0,0,0,90", 24) + "\naway" + strings.Repeat(",0", 4*24) + "\n"
	path := filepath.Join(t.TempDir(), "load.csv")
	if err := os.WriteFile(path, []byte(trace), 0o600); err != nil {
		t.Fatal(err)
	}
	r, err := Run(t.Context(), Config{Members: 12, Demand: 0.25, Seed: 1, Load: path})
	if err != nil {
		t.Fatal(err)
	}
	on, off := r.Learning, r.NotLearning
	if r.Hours != 12 || off.ForcedMoves == 0 || off.LostHours == 0 || on.ForcedMoves > off.ForcedMoves/2 ||
		on.LostHours > off.LostHours/2 || on.MeanWaitS > off.MeanWaitS || on.Finished < max(off.Finished, r.Tasks/2) {
		t.Errorf("%+v", r)
	}
}

func TestModelledOwnersMostlyKeepOfficeHours(t *testing.T) {
	rng, present := rand.New(rand.NewPCG(1, 1)), [3]int{}
	for range 100 {
		load := drawOffice(rng, week)
		for i, at := range []time.Duration{day + 12*time.Hour, day + 4*time.Hour, 5*day + 12*time.Hour} {
			if load[at/tick] > takenAbove {
				present[i]++
			}
		}
	}
	if present[0] < 40 || present[0] > 80 || slices.Max(present[1:]) > 10 {
		t.Errorf("of 100 owners, so many are there on Tuesday at noon, at night, and on Saturday: %v", present)
	}
}
