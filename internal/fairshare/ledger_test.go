package fairshare

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

var (
	start = time.Unix(1_800_000_000, 0)
	alice = Association{"alice", "lab"}
)

func gpu(seconds float64) Resources { return Resources{GPUSeconds: seconds} }

func TestUsageHalvesAndThenIsForgotten(t *testing.T) {
	l := Ledger{HalfLife: time.Hour}
	l.Charge(start, Charge{alice, "", Resources{80, 40, 8}})
	l.Charge(start.Add(2*time.Hour), Charge{alice, "", gpu(1)})
	l.Charge(start, Charge{alice, "", gpu(1)})
	if got := l.Used(alice); got != (Resources{20, 12, 2}) || got.Weighted(Weights{1, 10, 0.5}) != 141 {
		t.Errorf("after two half-lives, and a charge from a slow clock: %v", got)
	}
	if l.Advance(start.Add(100 * time.Hour)); len(l.ByAccount.entries)+len(l.ByLender.entries) != 0 {
		t.Errorf("still there: %+v", l)
	}
}

func TestARefundIsNoCredit(t *testing.T) {
	var l Ledger
	l.Charge(start, Charge{alice, "bob", Resources{10, 10, 10}}, Charge{alice, "bob", Resources{-4, -50, math.NaN()}},
		Charge{alice, "bob", gpu(3)})
	if want := (Resources{6, 3, 10}); l.Used(alice) != want || l.Balances()["bob"].Lent != want {
		t.Errorf("got %+v, want %v", l, want)
	}
}

func TestOwnMembersAreNeitherLentNorBorrowed(t *testing.T) {
	var l Ledger
	l.Charge(start, Charge{alice, "alice", gpu(1)}, Charge{alice, "bob", gpu(2)}, Charge{alice, "", gpu(4)},
		Charge{Association{User: "bob"}, "alice", gpu(8)})
	if want := (map[string]Balance{"alice": {gpu(8), gpu(6)}, "bob": {gpu(2), gpu(8)}}); !maps.Equal(l.Balances(), want) ||
		l.Used(alice) != gpu(7) {
		t.Errorf("got %v and %v, want %v", l.Used(alice), l.Balances(), want)
	}
}

func TestAFullBookForgetsTheSmallest(t *testing.T) {
	var b Book
	b.Add("heavy", "", gpu(1e6))
	for i := range 30_000 {
		b.Add(fmt.Sprint("user", i), "", gpu(100))
		b.Add("steady", "", gpu(1))
	}
	held := 0
	for e := range b.All() {
		held += e.bytes()
	}
	if held > MaxBookBytes || held < MaxBookBytes/2 || b.Total("heavy", "") != gpu(1e6) ||
		b.Total("steady", "") != gpu(30_000) {
		t.Errorf("%d bytes, with %v and %v", held, b.Total("heavy", ""), b.Total("steady", ""))
	}
}

func TestLedgerAgreesWithDecayingEachTotalAlone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		l, now, want := Ledger{HalfLife: time.Minute}, start, make([]float64, 4)
		user := func(i int) Association { return Association{User: fmt.Sprint("u", i)} }
		for range rapid.IntRange(1, 40).Draw(t, "charges") {
			seconds, who, amount := rapid.IntRange(0, 900).Draw(t, "wait"), rapid.IntRange(0, 3).Draw(t, "who"),
				float64(rapid.IntRange(-50, 99).Draw(t, "amount"))
			// The ledger also stops half way, which must make no difference.
			l.Advance(now.Add(time.Duration(seconds) * time.Second / 2))
			now = now.Add(time.Duration(seconds) * time.Second)
			l.Charge(now, Charge{user(who), "", gpu(amount)})
			for i := range want {
				want[i] *= math.Pow(0.5, float64(seconds)/60)
			}
			want[who] = max(0, want[who]+amount)
			for i := range want {
				if got := l.Used(user(i)).GPUSeconds; math.Abs(got-want[i]) > 1e-4 {
					t.Fatalf("u%d has %v, want %v", i, got, want[i])
				}
			}
		}
		var copied Book
		for e := range l.ByAccount.All() {
			copied.Add(e.User, e.Under, e.Resources)
		}
		if !slices.Equal(copied.entries, l.ByAccount.entries) {
			t.Fatalf("a copy has %v, want %v", copied.entries, l.ByAccount.entries)
		}
	})
}
