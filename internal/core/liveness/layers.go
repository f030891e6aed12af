package liveness

import (
	"slices"

	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// mostHolders is how many members one is told to fetch a layer from.
const mostHolders = 8

// heldLayers leaves out what no agent would say.
func heldLayers(beat *pb.Beat) []*pb.HeldLayer {
	return beat.GetLayers()[:min(len(beat.GetLayers()), fleet.MaxHeldLayers)]
}

func wholeLayers(beat *pb.Beat) (ids []string) {
	for _, layer := range heldLayers(beat) {
		if layer.GetWhole() && fleet.CheckName(layer.GetKeyspace()) == nil {
			ids = append(ids, fleet.LayerID(layer.GetKeyspace(), layer.GetManifest()))
		}
	}
	return ids
}

// Holders names other members that are up and have some of a layer. It begins with those whose names follow the
// asker's, so that a large fleet's members do not all turn to the same few.
func (s *Tracker) Holders(asker, keyspace, manifest string) *pb.LayerHolders {
	holders, names := &pb.LayerHolders{}, s.Doc.Members.IDs()
	at := slices.Index(names, asker)
	for i := 1; i < len(names) && len(holders.GetMembers()) < mostHolders; i++ {
		name := names[(at+i)%len(names)]
		held := heldLayers(s.LastBeat(name))
		switch j := slices.IndexFunc(held, func(layer *pb.HeldLayer) bool {
			return layer.GetManifest() == manifest && layer.GetKeyspace() == keyspace
		}); {
		case j < 0 || !s.Doc.Up(name):
		case held[j].GetWhole():
			holders.Members = append(holders.Members, name)
		default:
			holders.Arriving = append(holders.Arriving, name)
		}
	}
	holders.Arriving = holders.GetArriving()[:min(len(holders.GetArriving()), mostHolders-len(holders.GetMembers()))]
	return holders
}
