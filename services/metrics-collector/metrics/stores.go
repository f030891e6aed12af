package metrics

import (
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sublet/sublet/internal/bus"
)

// maxStores leaves room for streams that an admin has added.
const maxStores = 32

var (
	storeBytes   = describe("store_bytes", "What a store on the bus holds.", "store")
	storeCap     = describe("store_cap_bytes", "The most that it may hold.", "store")
	storeLagging = describe("store_lagging_replicas", "Its copies that are away or behind.", "store")
)

func (s sink) stores(stores []*jetstream.StreamInfo) {
	for _, info := range stores[:min(len(stores), maxStores)] {
		s.gauge(storeBytes, float64(info.State.Bytes), info.Config.Name)
		s.gauge(storeLagging, float64(len(bus.Lagging(info))), info.Config.Name)
		if info.Config.MaxBytes > 0 {
			s.gauge(storeCap, float64(info.Config.MaxBytes), info.Config.Name)
		}
	}
}
