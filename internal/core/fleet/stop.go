package fleet

import pb "github.com/sublet/sublet/proto/sublet/v1"

// StopAll is the value of stop.to that sends the stop signal to every process at once.
const StopAll = "all"

// Rewinds reports whether a subtask that is stopped without saving has its unfinished files taken back.
// That is for work that names no mode, and may be run again.
func Rewinds(spec *pb.Spec) bool {
	batch := spec.GetBatch()
	return batch != nil && spec.GetMigrate() == pb.Migrate_MIGRATE_STATE && !batch.GetSaves() && !batch.GetOnce()
}
