package files

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/grants"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	maxItemsAsked = 1000
	// itemsBytes keeps an answer within one message, whatever JSON makes of it.
	itemsBytes = 128 << 10
	// A list can be large, and an open page asks about it every second.
	listsKept, listKeptFor = 4, time.Minute
)

// Items is the endpoint that picks lines from a step's stored list, so that nobody has to fetch all of it.
func (s *Store) Items() bus.Endpoint {
	var reading sync.Mutex
	lists, _ := lru.New[[2]string, []string](listsKept) // It fails only for a size under one.
	read := func(ctx context.Context, keyspace, id string) ([]string, error) {
		reading.Lock()
		defer reading.Unlock()
		key := [2]string{keyspace, id}
		if lines, ok := lists.Get(key); ok {
			return lines, nil
		}
		text, err := content.Unwrap(ctx, keyspacePart{s, keyspace}, id)
		if errors.Is(err, content.ErrGone) {
			return nil, fleet.Refuse(fleet.NotFound, "its list is no longer in the store")
		}
		if err != nil {
			return nil, err
		}
		lines, err := definition.ParseItems(text)
		if err == nil {
			lists.Add(key, lines)
			time.AfterFunc(listKeptFor, func() { lists.Remove(key) })
		}
		return lines, err
	}
	needs := func(req *pb.ItemsRequest) *pb.GrantRequest {
		return &pb.GrantRequest{Access: pb.Access_ACCESS_FILES, Keyspace: req.GetKeyspace(), Manifest: req.GetManifest()}
	}
	answer := func(ctx context.Context, req *pb.ItemsRequest) (*pb.ItemsReply, error) {
		if len(req.GetIndexes()) > maxItemsAsked || !fleet.IsManifest(req.GetManifest()) {
			return nil, fleet.Refuse(fleet.Invalid, "name a list's manifest, and at most %d of its indexes", maxItemsAsked)
		}
		lines, err := read(ctx, req.GetKeyspace(), req.GetManifest())
		return &pb.ItemsReply{Items: pick(lines, req.GetIndexes())}, err
	}
	return bus.Handle(bus.Items, "read some lines of a step's list", grants.Guard(s.grants, needs, answer))
}

func pick(lines []string, indexes []uint32) []string {
	items := make([]string, len(indexes))
	for at, i := range indexes {
		if uint64(i) >= uint64(len(lines)) {
			continue
		}
		line := lines[i]
		if most := itemsBytes / len(indexes); len(line) > most {
			line = line[:most] + "…"
		}
		items[at] = strings.ToValidUTF8(line, "")
	}
	return items
}
