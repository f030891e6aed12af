package plugins

import (
	"cmp"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/core/sched/queue"
	"github.com/sublet/sublet/internal/pluginhost"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// List describes every plugin of a queue. stale says what is amiss with fair shares, if anything is.
func (s *Set) List(q *queue.Queue, rights fleet.Rights, stale string) *pb.PluginList {
	list, holds := &pb.PluginList{}, map[string]uint32{}
	for e := range q.All() {
		holds[e.HeldBy]++
	}
	for _, p := range q.Plugins() {
		view := &pb.PluginView{Name: p.Name, Kind: "built-in", State: "active", Holds: holds[p.Name]}
		if site := s.sites[p.Name]; site != nil {
			// Its trouble may name the tasks of others, or quote their labels.
			if site.describe(view); !rights.Admin {
				view.Trouble = ""
			}
		} else if p.Name == queue.FairShareName && stale != "" {
			view.State, view.Trouble = "stale", stale
		}
		list.Plugins = append(list.Plugins, view)
	}
	return list
}

func (s *site) describe(view *pb.PluginView) {
	record, data := s.record(), s.set.Doc.PluginData.Get(s.name)
	view.LoadedBy, view.LoadedAt = record.GetLoadedBy(), record.GetLoadedAt()
	view.DataBytes, view.PushedBy, view.PushedAt = uint32(len(data.GetJson())), data.GetPushedBy(), data.GetPushedAt()
	if view.Kind = "rules"; s.program != nil {
		view.Kind = "program"
	}
	for _, t := range s.tasks {
		if t.answer.GetFailure() != "" && t.stage != queue.Inactive {
			view.Failed++
		}
	}
	switch {
	case s.aside():
		view.State, view.Trouble, view.Failed = "set aside", record.GetSetAside(), 0
	case view.GetFailed() > 0:
		view.State, view.Trouble = "failing", s.failure
	case s.failure != "":
		view.Trouble = "it last failed " + s.failure
	}
}

// Query gives an admin one plugin's rules, data and report.
func (s *Set) Query(q *queue.Queue, rights fleet.Rights, stale, name string) (*pb.PluginDetail, error) {
	if err := rights.NeedAdmin("query a plugin"); err != nil {
		return nil, err
	}
	var names []string
	for i, view := range s.List(q, rights, stale).GetPlugins() {
		if names = append(names, view.GetName()); view.GetName() != name {
			continue
		}
		data := s.Doc.PluginData.Get(name)
		detail := &pb.PluginDetail{
			Plugin: view, Rules: s.Doc.Plugins.Get(name).GetRules(), Data: data.GetJson(),
			Report: pluginhost.Report(q.Plugins()[i]),
		}
		if p := cmp.Or(s.sites[name], &site{}).program; p != nil {
			detail.Report, detail.DataRefused = p.report, p.refused
			detail.DataPending = data != nil && data.GetVersion() != p.received
		}
		return detail, nil
	}
	return nil, noPlugin(name, names)
}

// Warnings name the plugins that are set aside.
func (s *Set) Warnings() (warnings []string) {
	s.each(func(site *site) {
		if site.aside() {
			warnings = append(warnings,
				"the plugin "+site.name+" is set aside, and has no part in this order; see `sublet plugin list`")
		}
	})
	return warnings
}
