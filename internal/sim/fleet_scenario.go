package sim

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/sublet/sublet/internal/units"
)

// scenario is everything about a run that the scheduler cannot change. Runs share one, and only read it.
type scenario struct {
	machines []machine
	programs []program
	length   time.Duration
}

// machine is a member's hardware and its owner.
type machine struct {
	name        string
	cores       uint32
	memoryBytes uint64
	owner       owner
}

// program computes without pause on all the cores that it books.
type program struct {
	name            string
	replicas, cores uint32
	memoryBytes     uint64
	// stateBytes is 0 for one that moves fresh.
	stateBytes uint64
}

// Each kind of thing has a random stream of its own, and so has each owner. So more programs or a
// longer run change nothing else, and two results can be compared.
const (
	machineStream = iota
	programStream
	traceStream
	firstOwnerStream
)

func stream(seed uint64, number int) *rand.Rand { return rand.New(rand.NewPCG(seed, uint64(number))) }

func oneOf[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// defaultLength shrinks as the fleet grows, since the rebalancer weighs every replica against every member each second.
func defaultLength(members, programs int) time.Duration {
	const pairsForAnHour, least = 400, 2 * time.Minute
	length := time.Hour * pairsForAnHour / time.Duration(members*max(members, programs))
	return min(max(length.Truncate(time.Minute), least), time.Hour)
}

func drawScenario(cfg FleetConfig) (*scenario, error) {
	sc := &scenario{length: cmp.Or(cfg.For, defaultLength(cfg.Members, cfg.Programs))}
	ownerOf := func(i int) owner { return drawOwner(stream(cfg.Seed, firstOwnerStream+i), sc.length) }
	if cfg.Load != "" {
		trace, err := readLoad(cfg.Load)
		if err != nil {
			return nil, err
		}
		if cfg.For > trace.length() {
			return nil, fmt.Errorf("%s covers only %s, and --for is %s; shorten the run",
				cfg.Load, units.Duration(trace.length()), units.Duration(cfg.For))
		}
		sc.length = min(sc.length, trace.length())
		rows := stream(cfg.Seed, traceStream).Perm(len(trace.rows))
		ownerOf = func(i int) owner { return trace.owner(rows[i%len(rows)]) }
	}

	rng := stream(cfg.Seed, machineStream)
	for i := range cfg.Members {
		cores := oneOf[uint32](rng, 4, 8, 16)
		sc.machines = append(sc.machines, machine{"m" + strconv.Itoa(i+1), cores, uint64(cores) * 4 << 30, ownerOf(i)})
	}
	rng = stream(cfg.Seed, programStream)
	for i := range cfg.Programs {
		p := program{name: "p" + strconv.Itoa(i+1), replicas: oneOf[uint32](rng, 1, 1, 2), cores: oneOf[uint32](rng, 1, 2, 4)}
		p.memoryBytes = uint64(p.cores) * oneOf[uint64](rng, 1, 2, 6) << 30
		p.stateBytes = oneOf[uint64](rng, 0, 16<<20, 256<<20, 2<<30)
		sc.programs = append(sc.programs, p)
	}
	return sc, nil
}

func (sc *scenario) ownerLoad() float64 {
	var sum float64
	for _, m := range sc.machines {
		sum += m.owner.mean(sc.length)
	}
	return ratio(sum, float64(len(sc.machines)))
}

// file is the program as a user would write it.
func (p program) file() []byte {
	migrate := "state"
	if p.stateBytes == 0 {
		migrate = "fresh"
	}
	return fmt.Appendf(nil, "{kind: program, keyspace: sim, name: %s, command: [compute], replicas: %d, migrate: %s, "+
		"needs: {cpu: %d, memory: %dMiB}}",
		p.name, p.replicas, migrate, p.cores, p.memoryBytes>>20)
}
