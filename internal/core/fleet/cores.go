package fleet

import pb "github.com/sublet/sublet/proto/sublet/v1"

// NamesCores reports whether work has said how many cores it needs. A runner has its pool's needs with the defaults
// already in them, so there the default is never taken as named.
func NamesCores(spec *pb.Spec) bool {
	needs := spec.GetNeeds()
	return needs.GetCpuMillis() != defaultCPUMillis || needs.GetCpuNamed() && spec.GetPool() == ""
}

// NameCores sets the cores that a user has given. Only the default needs a mark, so no other spec's id depends on it.
func NameCores(needs *pb.Needs, millis uint32) {
	needs.CpuMillis, needs.CpuNamed = millis, millis == defaultCPUMillis
}

// BookedByUse reports whether the CPU that work books follows what it is seen to want.
func BookedByUse(spec *pb.Spec) bool { return !NamesCores(spec) && !spec.GetNeeds().GetRevocable() }
