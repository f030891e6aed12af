package request

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/commit"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// maxVersions is of all a keyspace's data sets together, which keeps their list within one message.
const maxVersions = 200

// Data adds a version to a data set, or removes some. Work keeps the version that it was submitted with.
func (s *Commands) Data(caller string, req *pb.DataRequest) (*pb.WriteReply, error) {
	keyspace, name := req.GetKeyspace(), req.GetName()
	if err := cmp.Or(fleet.CheckName(keyspace), fleet.CheckName(name)); err != nil {
		return nil, fleet.Refuse(fleet.Invalid, "%v", err)
	}
	set := &pb.DataSet{Keyspace: keyspace, Name: name}
	proto.Merge(set, s.Doc.DataSets.Get(fleet.DataSetID(set)))
	change := s.removeData
	if req.GetLayer() != nil {
		change = s.pushData
	}
	what, result, err := change(caller, set, req)
	if err != nil {
		return nil, err
	}
	if result != "unchanged" {
		event := &pb.Event{Kind: "data." + result, Keyspace: keyspace, Name: name, Actor: caller}
		s.Emit(event, "the data set %s is %s", what, result)
	}
	return commit.Effect(what, result, ""), nil
}

func (s *Commands) pushData(caller string, set *pb.DataSet, req *pb.DataRequest) (what, result string, err error) {
	layer := &pb.Layer{
		Kind: fleet.DataLayer, Manifest: req.GetLayer().GetManifest(), Path: req.GetLayer().GetPath(),
		File: req.GetLayer().GetFile(), Origin: req.GetLayer().GetOrigin(),
		Bytes: req.GetLayer().GetBytes(), Files: req.GetLayer().GetFiles(),
	}
	if err := definition.CheckLayer(layer); err != nil {
		return "", "", fleet.Refuse(fleet.Invalid, "%v", err)
	}
	if n := len(set.GetVersions()); n > 0 && proto.Equal(set.GetVersions()[n-1].GetLayer(), layer) {
		return fmt.Sprint(set.GetName(), "@", set.GetVersions()[n-1].GetNumber()), "unchanged", nil
	}
	versions := 0
	for _, other := range s.Doc.Find.DataSetsIn(set.GetKeyspace()) {
		versions += len(other.GetVersions())
	}
	if versions >= maxVersions {
		return "", "", fleet.Refuse(fleet.Conflict, "keyspace %s has %d versions of data sets, which is the limit; "+
			"remove one with `sublet data rm NAME@VERSION`", set.GetKeyspace(), maxVersions)
	}
	set.Pushes++
	set.Versions = append(set.Versions,
		&pb.DataVersion{Number: set.GetPushes(), Layer: layer, PushedBy: caller, PushedAt: s.Timestamp()})
	s.Doc.DataSets.Put(set)
	return fmt.Sprint(set.GetName(), "@", set.GetPushes()), "created", nil
}

func (s *Commands) removeData(_ string, set *pb.DataSet, req *pb.DataRequest) (what, result string, err error) {
	before := len(set.GetVersions())
	if before == 0 {
		var names []string
		for _, other := range s.Doc.Find.DataSetsIn(set.GetKeyspace()) {
			names = append(names, other.GetName())
		}
		return "", "", fleet.Refuse(fleet.NotFound, "keyspace %s has no data set %s; %s",
			set.GetKeyspace(), set.GetName(), suggest.Hint(set.GetName(), "data sets", names))
	}
	if what = set.GetName(); req.GetVersion() > 0 {
		what += fmt.Sprint("@", req.GetVersion())
	}
	set.Versions = slices.DeleteFunc(set.Versions, func(v *pb.DataVersion) bool {
		return req.GetVersion() == 0 || req.GetVersion() == v.GetNumber()
	})
	switch len(set.GetVersions()) {
	case before:
		return "", "", fleet.Refuse(fleet.NotFound, "there is no %s; `sublet data ls` lists the versions", what)
	case 0:
		s.Doc.DataSets.Delete(fleet.DataSetID(set))
	default:
		s.Doc.DataSets.Put(set)
	}
	return what, "deleted", nil
}
