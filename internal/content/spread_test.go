package content

import (
	"context"
	"errors"
	"testing"
)

// counted is a holder that answers in one way, and counts how often.
type counted struct {
	read  Reader
	err   error
	asked int
}

func (c *counted) Get(ctx context.Context, hashes []Hash) ([][]byte, error) {
	if c.asked++; c.err != nil {
		return nil, c.err
	}
	return c.read.Get(ctx, hashes)
}

func TestSpreadSharesTheWorkAndPassesOverBadHolders(t *testing.T) {
	chunk, errDead := []byte("chunk"), errors.New("it has died")
	holding := func(data []byte) *counted { return &counted{read: func(Hash) []byte { return data }} }
	get := func(source Source) (string, error) {
		data, err := source.Get(t.Context(), []Hash{Sum(chunk)})
		return string(data[0]), err
	}
	a, b, store := holding(chunk), holding(chunk), holding(chunk)
	dead, corrupt, empty := &counted{err: errDead}, holding([]byte("wrong")), holding(nil)
	source := Spread([]Source{dead, corrupt, empty, a, b}, store)
	for range 10 {
		if data, err := get(source); data != "chunk" || err != nil {
			t.Fatalf("it gave %q, %v", data, err)
		}
	}
	if a.asked != 5 || b.asked != 5 || dead.asked != 1 || corrupt.asked != 1 || store.asked != 0 {
		t.Errorf("a, b, dead, corrupt and the store were asked %d, %d, %d, %d and %d times",
			a.asked, b.asked, dead.asked, corrupt.asked, store.asked)
	}
	if data, err := get(Spread([]Source{dead, empty}, store)); data != "chunk" || err != nil {
		t.Errorf("with only the store left it gave %q, %v", data, err)
	}
	if _, err := get(Spread([]Source{dead, empty}, nil)); !errors.Is(err, errDead) {
		t.Errorf("a chunk that the dead holder may have had gave %v", err)
	}
	if data, err := get(Spread([]Source{empty}, nil)); data != "" || err != nil {
		t.Errorf("a chunk that nobody has gave %q, %v", data, err)
	}
}
