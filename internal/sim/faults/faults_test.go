package faults

import (
	"context"
	"errors"
	"flag"
	"strings"
	"testing"
)

var seeds = flag.Int("seeds", 300, "how many seeds to try")

func TestSeeds(t *testing.T) {
	const batch = 20
	var sum Result
	for first := 1; first <= *seeds; first += batch {
		r, err := RunSeeds(t.Context(), Config{Seed: uint64(first), For: DefaultLength}, batch)
		if err != nil || r.Violations > 0 {
			t.Fatal(err, "\n", strings.Join(r.FirstViolations, "\n"))
		}
		sum.add(r, Config{})
	}
	if min(sum.Faults, sum.Takeovers, sum.Tasks, sum.Setups, sum.Restores, sum.Voluntary, sum.Reverted,
		sum.Moves-sum.Reverted) < *seeds/10 {
		t.Errorf("too little happened for that to show much: %+v", sum)
	}
}

func TestSeedsThatWereNeverTriedAreNoPass(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := RunSeeds(ctx, Config{For: DefaultLength}, 5); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestASeedAlwaysTellsTheSameStory(t *testing.T) {
	for seed := range uint64(10) {
		var stories [2]strings.Builder
		for i := range stories {
			if _, err := Run(t.Context(),
				Config{Seed: seed, Members: 3 + int(seed), For: DefaultLength / 2, Story: &stories[i]}); err != nil {
				t.Fatal(err)
			}
		}
		if stories[0].String() != stories[1].String() || !strings.Contains(stories[0].String(), "FAULT") {
			t.Errorf("seed %d told two stories, or one without faults", seed)
		}
	}
}

func TestWhatAStateIncludes(t *testing.T) {
	first := &line{}
	second, fork := &line{from: state{first, 5}}, &line{from: state{first, 3}}
	for _, c := range []struct {
		state, other state
		want         bool
	}{
		{state{first, 5}, state{}, true},
		{state{second, 9}, state{first, 5}, true},
		{state{first, 5}, state{second, 5}, true},
		{state{second, 9}, state{first, 6}, false},
		{state{fork, 9}, state{second, 6}, false},
		{state{}, state{first, 1}, false},
	} {
		if c.state.includes(c.other) != c.want {
			t.Errorf("%+v", c)
		}
	}
}
