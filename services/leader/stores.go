package leader

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// stores tells users, who have no rights in JetStream, how full the stores are and how well they are replicated.
func (t *term) stores(ctx context.Context, caller string, _ *none) (*pb.StoreList, error) {
	if _, err := t.rights(ctx, caller); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	list, lister := &pb.StoreList{}, t.store.js.ListStreams(ctx)
	for info := range lister.Info() {
		list.Stores = append(list.Stores, &pb.StoreView{
			Name: info.Config.Name, Bytes: info.State.Bytes, MaxBytes: uint64(max(info.Config.MaxBytes, 0)),
			Replicas: uint32(info.Config.Replicas),
			Lagging:  bus.Lagging(info), DropsOldest: info.Config.Discard == jetstream.DiscardOld,
		})
	}
	if bus.Transient(lister.Err()) {
		return nil, bus.ErrNoAnswer
	}
	return list, lister.Err()
}
