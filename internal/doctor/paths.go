package doctor

import pb "github.com/sublet/sublet/proto/sublet/v1"

func paths(name string, facts *pb.Facts) *pb.Finding {
	const check = "paths"
	const harm = ", so guests see a path of its own, and it takes no work that has run at its submitter's"
	switch c := facts.GetConfinement(); {
	case facts.GetFixedPaths():
		return OK(check, "guests see their directory at their submitter's path")
	case c.GetNamespaces():
		return Warn(check, "its keeper was started without mount namespaces"+harm,
			"`sublet drain "+name+"`, restart its agent once no guest is left, and `sublet uncordon "+name+"`")
	case c.GetUids():
		return Warn(check, "it can make no mount namespace"+harm,
			"run the agent outside a container, or give that CAP_SYS_ADMIN")
	default:
		return Warn(check, "it can make no mount namespace"+harm, c.GetFix())
	}
}
