package fairshare

import (
	"cmp"
	"iter"
	"slices"
)

const (
	// MaxBookBytes bounds a book, counting each entry as its two names and EntryBytes.
	// A ledger's two books then fit in a message.
	MaxBookBytes = 480 << 10
	// EntryBytes is room for an entry's three numbers and its framing.
	EntryBytes = 36
	// trimToBytes leaves room in a book that was full, or each newcomer would be the smallest and go before their usage
	// could add up.
	trimToBytes = MaxBookBytes / 8 * 7
	// negligibleSeconds is where decay ends. It also absorbs what rounding leaves of a full refund.
	negligibleSeconds = 1e-6
)

// Entry is a user's total under one account, or under one lender.
type Entry struct {
	User, Under string
	Resources
}

type entryKey struct{ user, under string }

func (e Entry) bytes() int { return len(e.User) + len(e.Under) + EntryBytes }

// Book is a bounded set of totals. When it is full, it forgets the smallest.
type Book struct {
	entries []Entry
	index   map[entryKey]int
	bytes   int
}

// Add changes a total, never to below zero.
func (b *Book) Add(user, under string, amount Resources) {
	i, known := b.index[entryKey{user, under}]
	if !known {
		i = len(b.entries)
		b.append(Entry{User: user, Under: under})
	}
	e := &b.entries[i]
	if e.Resources = e.Plus(amount); e.size() < negligibleSeconds {
		b.remove(i)
	}
	if b.bytes > MaxBookBytes {
		b.trim()
	}
}

// Total returns zero for a total that the book does not have.
func (b *Book) Total(user, under string) Resources {
	if i, ok := b.index[entryKey{user, under}]; ok {
		return b.entries[i].Resources
	}
	return Resources{}
}

// All yields every entry. Adding them to an empty book makes an exact copy.
func (b *Book) All() iter.Seq[Entry] { return slices.Values(b.entries) }

func (b *Book) append(e Entry) {
	if b.index == nil {
		b.index = map[entryKey]int{}
	}
	b.index[entryKey{e.User, e.Under}] = len(b.entries)
	b.entries, b.bytes = append(b.entries, e), b.bytes+e.bytes()
}

func (b *Book) remove(i int) {
	gone, last := b.entries[i], b.entries[len(b.entries)-1]
	b.entries[i], b.index[entryKey{last.User, last.Under}] = last, i
	delete(b.index, entryKey{gone.User, gone.Under})
	b.entries, b.bytes = b.entries[:len(b.entries)-1], b.bytes-gone.bytes()
}

func (b *Book) scale(factor float64) {
	for i := len(b.entries) - 1; i >= 0; i-- {
		e := &b.entries[i]
		if e.Resources = e.Times(factor); e.size() < negligibleSeconds {
			b.remove(i)
		}
	}
}

func (b *Book) trim() {
	entries := b.entries
	slices.SortFunc(entries, func(a, b Entry) int {
		return cmp.Or(cmp.Compare(b.size(), a.size()), cmp.Compare(a.User, b.User), cmp.Compare(a.Under, b.Under))
	})
	*b = Book{}
	for _, e := range entries {
		if b.bytes+e.bytes() <= trimToBytes {
			b.append(e)
		}
	}
}
