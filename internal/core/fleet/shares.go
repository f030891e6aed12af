package fleet

import (
	"fmt"
	"slices"
	"time"

	"github.com/sublet/sublet/internal/units"
)

// Every bound that keyspaces have in common is divided by one of two rules: Share, or Allowance for bytes that must
// stay.

// Share divides a bound max-min fairly. Those who hold less than an equal part keep all that they have, and the others
// get equal parts of the rest. It returns that part, or the bound itself if there is room for everyone.
func Share(bound int, held []int) int {
	left := bound
	for i, some := range slices.Sorted(slices.Values(held)) {
		if part := left / (len(held) - i); some > part {
			return part
		}
		left -= some
	}
	return bound
}

// Allowance is what one keyspace may hold of something that cannot be taken back from it: three quarters of what the
// others leave. So the total stays within the bound, and whoever comes next still finds room.
func Allowance(bound, others int) int { return max(bound-others, 0) / 4 * 3 }

// StreamBounds says at what size a stream with this cap is trimmed, and how much is then divided among keyspaces.
// The rest is room for what arrives while that is done.
func StreamBounds(maxBytes int64) (trimAt, keep int) {
	return int(maxBytes / 4 * 3), int(maxBytes / 3 * 2)
}

// KeepHistoryFor is how long a task stays once it is expendable, unless its keyspace is over its share.
const KeepHistoryFor = 14 * 24 * time.Hour

// Caps bound the fleet document. With their defaults it stays within its bucket.
type Caps struct {
	Waiting, History                           int
	HistoryBytes, DefinitionBytes, ResultBytes int
}

func (c *Caps) table() []setting {
	return []setting{
		{"cap.waiting", "100000", "tasks that have not ended", count(&c.Waiting, 1_000_000)},
		{"cap.history", "10000", "ended tasks that may go early, and as many whose files were never fetched",
			count(&c.History, 1_000_000)},
		{"cap.history_size", "64MiB", "records of the ended tasks that may go early", size(&c.HistoryBytes)},
		{"cap.definitions", "256MiB", "records of programs, and of tasks that have not ended or were never fetched",
			size(&c.DefinitionBytes)},
		{"cap.results", "512MiB", "records of those tasks' results", size(&c.ResultBytes)},
	}
}

func size(field *int) value {
	const least, most = 16 * units.KiB, 64 * units.GiB
	return value{
		get: func() string { return units.Size(uint64(*field)) },
		set: func(text string) error {
			n, err := units.ParseSize(text)
			if err != nil {
				return err
			}
			if n < least || n > most {
				return fmt.Errorf("%s is not from %s to %s", text, units.Size(least), units.Size(most))
			}
			// It is stored as it is shown, and the next leader must read the same.
			n, err = units.ParseSize(units.Size(n))
			*field = int(n)
			return err
		},
	}
}
