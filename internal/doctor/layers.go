package doctor

import pb "github.com/sublet/sublet/proto/sublet/v1"

func layers(name string, facts *pb.Facts) *pb.Finding {
	const check, none = "layers", "it takes no work with an environment, data or an image, as "
	switch {
	case facts.GetArchitecture() == "":
		return Warn(check, none+"its agent is from an earlier release", "upgrade sublet there")
	case facts.GetNoLayers() != "" && !facts.GetFixedPaths():
		return Warn(check, none+facts.GetNoLayers(), "apply the fix for its check of paths")
	case facts.GetNoLayers() != "":
		return Warn(check, none+facts.GetNoLayers(),
			renewSupervisor(name))
	case facts.GetNoImageDriver() != "":
		return Warn(check, "it takes no image that wants a GPU, as "+facts.GetNoImageDriver(),
			"install the NVIDIA Container Toolkit, and run `sudo nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml`")
	case facts.GetNoFuse() != "":
		return Warn(check, "guests wait until all of their layers have arrived ("+facts.GetNoFuse()+")",
			"load the module fuse, let the agent open /dev/fuse, and restart the agent")
	case facts.GetLibc() == "":
		return OK(check, "guests start while their layers arrive; it has no glibc, which most environments need")
	}
	return OK(check, "guests start while their layers arrive; it has glibc %s", facts.GetLibc())
}
