package reason

const (
	booked = "booked by its owner"
	doctor = "do as `sublet doctor {member}` says"
	wanted = "is short of cpu: its guests want {1} of its {2}, and this needs {3}"
	wait   = "wait for a subtask on {member} to end"
)

// The member is closed to all work.
var (
	Down     = forNow("down", "is down", "start the agent on {member}")
	Drained  = forNow("drained", "is drained", "run `sublet uncordon {member}`")
	Cordoned = forNow("cordoned", "is cordoned", "run `sublet uncordon {member}`")
	Faulty   = forNow("unable to run guests", "cannot run guests: {1}", "see the agent's log on {member}")
	Failing  = forNow("failing", "{1}", "wait for that to pass, or mend {member} and run `sublet uncordon {member}`")
	Withheld = forNow("not lent now", "{1}", "wait for {member} to be lent again")
	Busy     = forNow("busy", "is busy with its owner's work", "wait for the owner of {member} to finish")
	Revoked  = never("revoked", "has been revoked", "invite {member} again")
)

// It is the wrong member for this work.
var (
	Unconfined    = never("unable to confine", "cannot confine guests, so takes only its owner's work", doctor)
	LentToOthers  = never("lent to others", "is not lent to {1}", "ask the owner of {member}")
	Evicted       = forNow("closed to it", "has had {1} sent away by its owner", "ask the owner of {member}")
	BookedUnknown = forNow(booked, "is booked by its owner, and has not reported from when", "wait for its next sample")
	BookedTask    = forNow(booked,
		"is booked by its owner in {1}, when this might still run and could not leave without a loss",
		"give it a --time that ends before then, or have it save and give it --migrate state")
	BookedProgram = forNow(booked, "is booked by its owner in {1}, and this could not leave", "let it migrate")
	Required      = never("not {1}", "is not {1}, which {2} requires", "change `require` of {2}")
	Avoided       = never("avoided", "is {1}, which {2} avoids", "change `avoid` of {2}")
	Constraint    = never("against its constraint", "does not meet {1}", "change `constraint` of {2}")
	Neighbours    = forNow("against its constraint", "has work that does not meet {1}", "wait for that to change")
	Exclusive     = never("exclusive", "takes only work that requires {1}", "add that to `require` of {2}")
	KeptForGPUs   = never("kept for GPU work", "has GPUs, and scarce_gpus keeps it for work that wants one",
		"pin it there, or have an admin turn scarce_gpus off")
	OtherPool  = never("of another pool", "is not in the pool {1}", "start a member with --label pool={1}")
	HasScope   = never("of another scope", "takes only tasks of scope {1}", "give the task that scope")
	LacksScope = never("of another scope", "is not of scope {1}", "start a member with --label scope={1}")
	Tried      = never("unable to start it", "has tried, and there it {1}", "mend that, then cancel and retry the task")
	NoAnchor   = forNow("without its program", "has no running replica of {1}, which it is colocated with",
		"see `sublet why {1}`")
	HasRank    = forNow("with another rank", "already has a rank of this group", "add a member")
	PerMember  = forNow("at per_member", "already has {1} of this task, and per_member is {2}", "wait for one to end")
	MaxMembers = forNow("beyond max_members", "would be one more than max_members, which is {1}",
		"raise that with `sublet modify`")
	NotShared = never("without its file system", "does not let this user write to {1}",
		"have its owner give --unix-accounts and --share PATH:rw, and an admin invite you with --unix-account")
	OtherPaths = never("without fixed paths", "cannot show the working directory at the path that the work has seen",
		doctor)
)

// It cannot show the work's layers.
var (
	NoLayers          = never("unable to show layers", "cannot show an environment, data or an image, as {1}", doctor)
	OtherArchitecture = never("of another architecture", "is {1}, and {2} is for {3}", "add a member that is {3}")
	OldLibc           = never("with too old a C library", "has {1}, and {2} needs glibc {3}",
		"upgrade {member}, or use an image, which brings its own")
	NoImageDriver = never("unable to give images GPUs", "cannot put its GPU driver in an image, as {1}", doctor)
)

// It has too little of something.
var (
	TooSmall       = never("too small", "has only {2} in all, and needs.{1} is {3}", "lower needs.{1}")
	TooSmallToPark = never("too small",
		"has only {1} of host memory, and needs.gpu_memory books as much of that to be parked in",
		"ask for less, or for whole GPUs")
	FewPorts = never("with too few ports", "lends only {1}, and this needs {2}",
		"ask for fewer, or have the owner of {member} widen --port-range")
	NoGPU         = never("without GPUs", "lends no GPU", "add a member that has one")
	NoDriver      = forNow("without GPUs", "lends no GPU at present: {1}", doctor)
	OtherGPUs     = never("without such GPUs", "has {1}, and needs.gpus is {2}{3}", "ask for less")
	UnknownMemory = forNow("of unknown memory", "has not reported its memory", "see the agent's log on {member}")
	UnknownDisk   = forNow("of unknown disk", "has not reported its disk", "wait for its next sample")
	Full          = forNow("full", "has the most placements that a member may, {1}", "run fewer replicas")
	ShortOf       = short("short of {1}", "is short of {1}: {2} {3}, {4} needed",
		"free {1} on {member}, or lower needs.{1}")
	ShortOfGPUs = short("short of GPUs", "is short of GPUs: {1}", "wait for a GPU on {member}")
	CPUWanted   = short("short of cpu", wanted, wait)
	CPUUntried  = short("short of cpu", wanted+" until it is seen to use less, as it names no cores", wait)
	CPUSeen     = short("short of cpu", wanted+", as it names no cores and has been seen to want that",
		wait+", or name them with --cpu")
)

// It cannot carry on with a live process.
var (
	NoRestore = never("unable to move processes", "cannot take work with migrate: process, as {1}",
		doctor+", or use migrate: state")
	NoDumps = never("unable to restore its process", "cannot restore its process, as {1}",
		doctor+", or give the process up with migrate: state")
	FrozenElsewhere = never("not where its process is frozen", "cannot be given the process, which is frozen on {1}: {2}",
		"wait for room there, or cancel it")
	MorePrivilege = never("unable to confine processes",
		"would give the process more privilege than it has had, as {1}", doctor)
	OtherPlatform  = never("unlike the process's machine", "{1}", "add a member like the one on which it started")
	OtherLibraries = never("without its libraries", "{1}",
		"install or share the same file on {member}, and restart its agent")
)
