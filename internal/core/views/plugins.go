package views

import (
	"github.com/sublet/sublet/internal/core/fleet"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Plugins lists those that order the queue.
func (s *Views) Plugins(rights fleet.Rights) *pb.PluginList {
	return s.queue.Site.List(s.queue.Queue, rights, s.queue.Shares.Stale())
}

// Plugin describes one of them.
func (s *Views) Plugin(rights fleet.Rights, name string) (*pb.PluginDetail, error) {
	return s.queue.Site.Query(s.queue.Queue, rights, s.queue.Shares.Stale(), name)
}

// NoteSharesCurrent takes the priority service's word for that, which comes with its request for the accounts.
func (s *Views) NoteSharesCurrent() { s.queue.Shares.NoteCurrent() }
