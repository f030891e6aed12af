package fleet

import pb "github.com/sublet/sublet/proto/sublet/v1"

// Failing says why a member's card, or with "" the member itself, is given no new work for a while, or returns "".
// It reads after the name of either.
func Failing(m *pb.Member, gpu string) string {
	for _, f := range m.GetFailing() {
		if f.GetGpu() == gpu {
			return f.GetWhy()
		}
	}
	return ""
}
