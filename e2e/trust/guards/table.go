package main

import "github.com/sublet/sublet/e2e/overlay"

// guard is one line of defence. Where several layers hold it, its edits remove them all.
type guard struct {
	name  string
	edits []overlay.Edit
	// tests must each report a breach once the edits are made.
	tests []string
}

const (
	agent   = "services/member-agent"
	sandbox = agent + "/runtime/sandbox"

	keyspaces = "TestAUserReachesOnlyTheirKeyspaces/"
	replies   = "TestAReplySubjectCannotReachTheDocument/"
	allDisk   = "TestAllOfAUsersDiskCounts/"
	reaching  = "TestWhoMayReachIntoAGuest/"
	flood     = "TestOneUserFloodsEveryBoundAndAnotherLosesNothing"
	itself    = "TestAMemberSpeaksAndListensOnlyAsItself/"
)

var (
	operatorMode = overlay.Replace("internal/busserver", "TrustedOperators: []*jwt.OperatorClaims{operator}, "+
		"SystemAccount: operator.SystemAccount, AccountResolver: accounts,", "ServerName: operator.Name,")

	view = overlay.Replace(sandbox, "func buildView(l *pb.Launch) error {",
		"func buildView(l *pb.Launch) error { return nil;")
	landlock = overlay.Replace(sandbox, "func restrictWithLandlock(l *pb.Launch) error {",
		"func restrictWithLandlock(l *pb.Launch) error { return nil;")
	uid = overlay.Replace(sandbox, "err := errors.Join(syscall.Setgroups(groupsOf(l)), "+
		"syscall.Setgid(int(l.GetGid())), syscall.Setuid(int(l.GetUid())))", "err := error(nil)")
	network = overlay.Replace(agent, "if !u.confinement.GetNetwork() {", "if true {")
	scopes  = overlay.Replace(sandbox,
		"attr.Scoped = unix.LANDLOCK_SCOPE_ABSTRACT_UNIX_SOCKET | unix.LANDLOCK_SCOPE_SIGNAL", "")
)

// confined names these lines' tests under every kind of agent.
func confined(lines ...string) (tests []string) {
	for _, kind := range []string{"root", "rootless", "container", "no-landlock"} {
		for _, line := range lines {
			tests = append(tests, "TestConfinement/"+kind+"/"+line)
		}
	}
	return tests
}

var guards = []guard{
	{"credentials and signatures", []overlay.Edit{operatorMode}, []string{"TestNoCredentials", "TestTokens/forged"}},
	{"a token's uses", []overlay.Edit{overlay.Replace("internal/core", "i.UsesLeft--", "")}, []string{"TestTokens/used"}},
	{"a token's expiry", []overlay.Edit{
		overlay.Replace("internal/auth", "claims.Expires = expires.Unix()", ""),
		overlay.Replace("internal/core", "!s.Now.Wall.Before(i.GetExpiresAt().AsTime())", "false"),
	}, []string{"TestTokens/expired"}},
	{"a token's checksum", []overlay.Edit{
		overlay.Replace("internal/auth", "binary.BigEndian.Uint32(sum) != crc32.ChecksumIEEE(raw)", "sum == nil"),
	}, []string{"TestTokens/altered"}},
	{"a token's name", []overlay.Edit{
		overlay.Replace("internal/core", "cmp.Or(invitation.GetName(), req.GetName())", "req.GetName()"),
	}, []string{"TestTokens/renamed"}},
	{"a token's pin", []overlay.Edit{
		overlay.Replace("internal/auth", "ca := pki.Pinned(chain, t.GetPin())", "ca := chain[len(chain)-1]"),
	}, []string{"TestTokens/mispinned"}},

	{"subjects under one's own name", []overlay.Edit{overlay.Replace("internal/auth", `"{{name()}}"`, `"*"`)},
		[]string{itself + "speaking", itself + "listening", reaching + "subjects"}},
	{"each role's subjects", []overlay.Edit{
		overlay.Replace("internal/auth", "jwt.Permissions{Pub: jwt.Permission{Allow: publish}, Sub: jwt.Permission{Allow: "+
			"append(subscribe, bus.Inbox(name)+rest)}}", "jwt.Permissions{}"),
	}, []string{"TestUsersAndMembersCannotGoRoundTheServices"}},
	{"serials cannot be guessed", []overlay.Edit{
		overlay.Replace("services/leader", "t.state.NewSerial = randomSerial", ""),
	}, []string{"TestAMemberCannotAddToTheOutputOfWorkThatItWasNotGiven"}},
	{"streams do not acknowledge", []overlay.Edit{overlay.Replace("internal/stores", "NoAck: true", "NoAck: false")},
		[]string{replies + "streams"}},
	{"answers go to the caller's inbox", []overlay.Edit{
		overlay.Replace("internal/bus", "func OwnInbox(subject, reply string) bool {",
			"func OwnInbox(subject, reply string) bool { return true;"),
	}, []string{replies + "services"}},

	{"keyspaces", []overlay.Edit{
		overlay.Replace("internal/core/fleet", "func (r Rights) Reach(keyspace string) bool {",
			"func (r Rights) Reach(keyspace string) bool { return true;"),
	},
		[]string{keyspaces + "logs", keyspaces + "chunks", keyspaces + "traces", keyspaces + "lists", keyspaces + "work"}},
	{"the collector's grants", []overlay.Edit{
		overlay.Replace("internal/grants", "case reply.GetGranted():", "case true:"),
	}, []string{keyspaces + "logs", keyspaces + "chunks"}},
	{"the token for metrics", []overlay.Edit{
		overlay.Replace("cmd/sublet", "h.fromThisMachine(r) && fromOwnOrSystemAccount(r)", "true"),
	},
		[]string{"TestMetricsTakeATokenOffLoopback"}},
	{"admins", []overlay.Edit{
		overlay.Replace("internal/core/fleet", "func (r Rights) NeedAdmin(what string) error {",
			"func (r Rights) NeedAdmin(what string) error { return nil;"),
	},
		[]string{"TestOnlyAnAdminRunsTheFleetAndEventsSayWho"}},

	{"secrets go only with an order", []overlay.Edit{
		overlay.Replace("internal/core", "if !s.Ordered(member, func(", "if false && !s.Ordered(member, func("),
	}, []string{"TestSecrets/members"}},
	{"secrets are sealed", []overlay.Edit{
		overlay.Replace("internal/seal", "return box.SealAnonymous(", "return plain, nil; return box.SealAnonymous("),
		overlay.Replace("internal/seal", "func (k Key) Open(sealed []byte, into proto.Message) error {",
			"func (k Key) Open(sealed []byte, into proto.Message) error { return proto.Unmarshal(sealed, into);"),
	}, []string{"TestSecrets/bus", "TestSecrets/disk"}},
	{"secrets are masked", []overlay.Edit{overlay.Replace(agent, "if len(m.values) == 0 {", "if true {")},
		[]string{"TestSecrets/logs"}},
	{"dumps are sealed", []overlay.Edit{
		overlay.Replace("internal/seal", "if data == nil {\n\t\treturn nil", "if true {\n\t\treturn data"),
	}, []string{"TestAStoredDumpShowsNoSecret"}},
	{"the key to dumps goes only with an order", []overlay.Edit{
		overlay.Replace("internal/core", "if !hasOrder {", "if false && !hasOrder {"),
	}, []string{"TestAStoredDumpShowsNoSecret"}},
	{"an id is never given again", []overlay.Edit{
		overlay.Replace("internal/core", "cmp.Or(s.expectedAs(name), s.freeID(name))", "name"),
	}, []string{"TestTheNextUserOfANameInheritsNothing"}},
	{"one instance of a member", []overlay.Edit{
		overlay.Replace("internal/core", `if held == "" ||`, "if true ||"),
	}, []string{"TestACopiedMemberIsRefusedAndItsWorkRunsOnce"}},

	{"a guest's files", []overlay.Edit{view, landlock, uid}, confined("home", "keys", "guest", "path", "share")},
	{"a guest's signals", []overlay.Edit{
		overlay.Replace(sandbox, "unix.CLONE_NEWPID | ", ""),
		overlay.Replace(sandbox, `{at: "/proc", fs: "proc"}, {at: "/dev",`, `{at: "/dev",`), scopes, uid,
		// Without a PID namespace there is no new /proc to mount.
		overlay.Replace(sandbox, "for _, path := range systemPaths {\n\t\tv.bind(",
			"for _, path := range append(systemPaths, \"/proc\") {\n\t\tv.bind("),
	}, confined("signal")},
	{"a guest's abstract sockets", []overlay.Edit{scopes, network}, confined("abstract")},
	{"a guest's network", []overlay.Edit{network}, []string{
		"TestConfinement/root/loopback", "TestConfinement/rootless/loopback", "TestConfinement/no-landlock/loopback",
	}},
	{"no network, no guests", []overlay.Edit{overlay.Replace("internal/core/fleet", " && !c.GetNeedsNetwork()", "")},
		[]string{"TestAMemberThatCanMakeNoNetworksTakesNoGuestsUnasked"}},
	{"who may reach into a guest", []overlay.Edit{overlay.Replace(agent, "if !s.Admits(", "if false && !s.Admits(")},
		[]string{reaching + "strangers"}},
	{"only its user runs commands in unconfined work", []overlay.Edit{
		overlay.Replace(agent, "!confined && v.caller != user", "!confined && false"),
	}, []string{reaching + "unconfined"}},
	{"only a guest's own ports", []overlay.Edit{
		overlay.Replace(agent, "for _, pid := range pids {\n\t\tfds, _ :=",
			"return true; for _, pid := range pids {\n\t\tfds, _ :="),
	}, []string{reaching + "ports"}},
	{"a user's disk", []overlay.Edit{
		overlay.Replace(agent, "if r.need > 0 && totals[user] > share &&", "if false && totals[user] > share &&"),
	}, []string{allDisk + "home", allDisk + "tmp", allDisk + "deleted", allDisk + "setup"}},
	{"a user's processes", []overlay.Edit{
		overlay.Replace(agent, "return proc.MostThreads() / 4", "return proc.MostThreads()"),
	},
		[]string{"TestAForkBombMeetsALimit/root", "TestAForkBombMeetsALimit/rootless"}},
	{"a user's shared memory", []overlay.Edit{
		overlay.Replace(agent, "files, device := SharedFiles(pids)", "var files, device uint64"),
	},
		[]string{"TestSharedMemoryCountsOnce/rootless"}},
	{"no sandbox, no guests", []overlay.Edit{
		overlay.Replace("internal/core/fleet", "(c.GetUids() || c.GetNamespaces())", "true"),
	}, []string{"TestAMemberThatCannotConfineTakesOnlyItsOwnersWork"}},

	{"bounds: shares of output", []overlay.Edit{
		overlay.Replace("internal/stores", "logs.Discard = jetstream.DiscardNew", ""),
		overlay.Replace("services/store/logs", "if t.maxBytes <= 0 || ", "if true || "),
	}, []string{flood}},
	{"bounds: shares of events",
		[]overlay.Edit{overlay.Replace("services/leader", "if info.Config.MaxBytes <= 0 || ", "if true || ")},
		[]string{flood}},
	{"bounds: unfetched files", []overlay.Edit{overlay.Replace("internal/core", "own.Unfetched > most {", "false {")},
		[]string{flood}},
	{"bounds: three quarters", []overlay.Edit{
		overlay.Replace("internal/core", "return held > most\n", "return held > most && false\n"),
	},
		[]string{flood}},
}
