package fleet

import (
	"cmp"
	"iter"
	"maps"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// workWeight stands for the small records of one program or task, so that many small definitions weigh something
	// too.
	workWeight = 2 * units.KiB
	// resultWeight stands for the names of a result's fields.
	resultWeight = 48
)

// StoredSize is about how long a record is as JSON, in which a user's text can take six times its bytes.
func StoredSize(record proto.Message) int {
	encoded, _ := proto.Marshal(record) // What is in the document has been checked.
	size := len(encoded)
	for _, b := range encoded {
		if b < ' ' {
			size += len(`\u0000`) - 1
		} else if b == '"' || b == '\\' {
			size++
		}
	}
	return size
}

// DefinitionWeight is what a definition adds to the document.
func DefinitionWeight(def *pb.Definition) int {
	if def.GetTask() != nil {
		return recipeWeight(def.GetRecipe())
	}
	return workWeight + StoredSize(def.GetSpec())
}

// recipeWeight counts the spec of the task's stage too, which repeats the recipe.
func recipeWeight(r *pb.Recipe) int { return workWeight + 2*StoredSize(r) }

// Holding is what a keyspace has in the document.
type Holding struct {
	// Waiting tasks have not ended. Of those that have, Unfetched ones have files that nobody has fetched, and the
	// others are Expendable.
	Waiting, Unfetched, Expendable int
	// ExpendableBytes are all the records of expendable tasks. The other two are of what must stay.
	ExpendableBytes, DefinitionBytes, ResultBytes int
}

func (h *Holding) add(o Holding, linked bool) {
	n := sign(linked)
	h.Waiting += n * o.Waiting
	h.Unfetched += n * o.Unfetched
	h.Expendable += n * o.Expendable
	h.ExpendableBytes += n * o.ExpendableBytes
	h.DefinitionBytes += n * o.DefinitionBytes
	h.ResultBytes += n * o.ResultBytes
}

func sign(linked bool) int {
	if linked {
		return 1
	}
	return -1
}

// TaskWeight sums up a task's records, which are loaded in any order.
type TaskWeight struct {
	Name    string
	EndedAt time.Time
	// AgesFrom is when it ended, or when its files were fetched after that.
	AgesFrom time.Time
	// WithFiles counts its results that have left files.
	WithFiles int

	exists, ended, fetched, deleting bool
	recipeBytes, resultBytes         int
}

// Holding is the task's part of its keyspace's.
func (w *TaskWeight) Holding() Holding {
	switch {
	case !w.exists || w.ended && w.deleting:
		return Holding{}
	case !w.ended:
		return Holding{Waiting: 1, DefinitionBytes: w.recipeBytes, ResultBytes: w.resultBytes}
	case w.WithFiles > 0 && !w.fetched:
		return Holding{Unfetched: 1, DefinitionBytes: w.recipeBytes, ResultBytes: w.resultBytes}
	}
	return Holding{Expendable: 1, ExpendableBytes: w.recipeBytes + w.resultBytes}
}

// HasFiles reports whether a subtask has left anything to fetch.
func HasFiles(r *pb.Result) bool { return cmp.Or(r.GetOutput(), r.GetChanges()) != "" }

// Holdings weighs what each keyspace has in the document.
type Holdings struct {
	total    Holding
	holdings map[string]Holding
	// tasks is by keyspace and then by name.
	tasks map[string]map[string]*TaskWeight
}

// Of returns what one keyspace holds, and what all do together.
func (hs *Holdings) Of(keyspace string) (own, total Holding) {
	return hs.holdings[keyspace], hs.total
}

// All lists the keyspaces that hold anything, in no order.
func (hs *Holdings) All() iter.Seq2[string, Holding] { return maps.All(hs.holdings) }

// Tasks lists a keyspace's tasks in no order.
func (hs *Holdings) Tasks(keyspace string) iter.Seq[*TaskWeight] {
	return maps.Values(hs.tasks[keyspace])
}

// Weight is about how many bytes of the document a keyspace's programs and tasks take, those in history included.
func (hs *Holdings) Weight(keyspace string) int {
	own, _ := hs.Of(keyspace)
	return own.DefinitionBytes + own.ResultBytes + own.ExpendableBytes
}

func (hs *Holdings) hold(keyspace string, part Holding, linked bool) {
	own := hs.holdings[keyspace]
	own.add(part, linked)
	hs.total.add(part, linked)
	if hs.holdings[keyspace] = own; own == (Holding{}) {
		delete(hs.holdings, keyspace)
	}
}

func (hs *Holdings) weigh(keyspace string, bytes int, linked bool) {
	hs.hold(keyspace, Holding{DefinitionBytes: bytes}, linked)
}

func (hs *Holdings) reweigh(keyspace, name string, change func(*TaskWeight)) {
	tasks := hs.tasks
	if tasks[keyspace] == nil {
		tasks[keyspace] = map[string]*TaskWeight{}
	}
	w := tasks[keyspace][name]
	if w == nil {
		w = &TaskWeight{Name: name}
		tasks[keyspace][name] = w
	}
	hs.hold(keyspace, w.Holding(), false)
	change(w)
	hs.hold(keyspace, w.Holding(), true)
	if !w.exists && w.recipeBytes+w.resultBytes == 0 {
		if delete(tasks[keyspace], name); len(tasks[keyspace]) == 0 {
			delete(tasks, keyspace)
		}
	}
}

func (hs *Holdings) weighTask(before, after *pb.Task) {
	work := cmp.Or(after, before).GetWork()
	hs.reweigh(work.GetKeyspace(), work.GetName(), func(w *TaskWeight) {
		w.exists, w.ended, w.fetched, w.deleting = after != nil, Ended(after), after.GetFetched(), work.GetDeleting()
		w.EndedAt, w.AgesFrom = after.GetEndedAt().AsTime(), after.GetFetchedAt().AsTime()
		if w.AgesFrom.Before(w.EndedAt) {
			w.AgesFrom = w.EndedAt
		}
	})
}

func (hs *Holdings) weighResults(page *pb.Results, linked bool) {
	hs.reweigh(page.GetKeyspace(), page.GetName(), func(w *TaskWeight) {
		w.resultBytes += sign(linked) * (StoredSize(page) + len(page.GetResults())*resultWeight)
		for _, result := range page.GetResults() {
			if HasFiles(result) {
				w.WithFiles += sign(linked)
			}
		}
	})
}

func (hs *Holdings) recipeChanged(before, after *pb.Recipe) {
	relink(before, after, func(r *pb.Recipe, linked bool) {
		hs.reweigh(r.GetKeyspace(), r.GetName(), func(w *TaskWeight) { w.recipeBytes += sign(linked) * recipeWeight(r) })
	})
}

func (hs *Holdings) specChanged(before, after *pb.Spec) {
	relink(before, after, func(s *pb.Spec, linked bool) {
		if s.GetBatch() == nil {
			hs.weigh(s.GetKeyspace(), StoredSize(s), linked)
		}
	})
}
