package main

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/sublet/sublet/"

// A rule bans packages that match `from`, but not `except`, from importing those that match `to`.
// With deep set, it holds through any chain of imports.
var rules = []struct {
	from, except, to string
	deep             bool
	why              string
}{
	{
		from: `^internal/core/|/reconcile$`,
		to:   `^(os|syscall|io/fs|math/rand|crypto/rand)(/|$)|^net($|/(http|rpc|smtp|textproto))`,
		why:  "the core may parse addresses, but does no I/O and draws no random numbers",
	},
	{
		from: `^internal/core/|/reconcile$`, to: `nats-io|^internal/(bus|auth|home|content|tracing)`, deep: true,
		why: "the core must run in a simulator",
	},
	{
		from: `.`, except: `^cmd/sublet$|^services/|^internal/sim/faults$`, to: `^services/`,
		why: "only the command imports services",
	},
	{
		from: `^(plugin|internal/pluginhost)$`, to: `nats-io|cel-go|^internal/(bus|auth|core)`, deep: true,
		why: "both the core and a site's own program import them",
	},
	{from: `^client$`, to: `cel-go`, deep: true, why: "only the leader compiles rules"},
	{from: `^services/priority`, to: `^services/`, why: "services share nothing but the bus"},
	{
		from: `^internal/fairshare$`, to: `^(os|net|syscall|io|math/rand|crypto/rand)(/|$)|^(internal|proto)/|\.`,
		why: "fair share is arithmetic, which the service and the simulator both run",
	},
	{
		from: `^internal/forecast$`, to: `^(os|net|syscall|io|math/rand|crypto/rand)(/|$)|^(internal|proto)/|\.`,
		why: "the forecast is pure, so that the service and the simulator both run it",
	},
	{
		from: `^services/warmpool`, to: `^services/(leader|member-agent|metrics-collector|priority|registrar|store)`,
		why: "services share nothing but the bus",
	},
	{
		from: `.`, except: `^services/warmpool/actions$`, to: `go-github`,
		why: "one package decides where a credential goes, and how often",
	},
	{from: `^services/store`, to: `^services/(leader|member-agent|metrics-collector|priority|registrar|warmpool)`,
		why: "services share nothing but the bus"},
	{from: `^services/registrar`, to: `^services/`, why: "services share nothing but the bus"},
	{
		from: `^services/leader`, to: `^services/(member-agent|metrics-collector|priority|registrar|warmpool|store)`,
		why: "services share nothing but the bus",
	},
	{
		from: `^services/member-agent`, to: `^services/(leader|metrics-collector|priority|registrar|warmpool|store)`,
		why: "services share nothing but the bus",
	},
	{
		from: `^services/metrics-collector`, to: `^services/(leader|member-agent|priority|registrar|warmpool|store)`,
		why: "services share nothing but the bus",
	},
	{
		from: `.`, except: `^services/leader$|^internal/(core/.*|sim|sim/faults|sim/owners)$`,
		to: `^internal/core/(sched|commit|control)$`, why: "the leader is the only decider",
	},
	{
		from: `.`, except: `^internal/(cli/simulate|sim/owners)$`, to: `^internal/sim(/|$)`,
		why: "only `sublet sim` may reach the core through the simulator",
	},
	{
		from: `^internal/sim(/|$)`, to: `nats-io|^internal/(bus|auth|home|content|tracing)`, deep: true,
		why: "a simulation needs no fleet",
	},
	{
		from: `^client$|^services/`, to: `nats-server|^internal/busserver$`, deep: true,
		why: "only the command links a server",
	},
	{
		from: `^internal/(cli|slurm|returns)(/|$)`, to: `nats-io|^internal/(bus|auth)$`,
		why: "the CLI reaches a fleet only through the public client",
	},
	{from: `.`, except: `^e2e/`, to: `^internal/gputest$`, why: "it is for tests"},
	{from: `.`, to: `^internal/(bustest|linktest)$`, why: "it is for tests"},
}

func TestImportRules(t *testing.T) {
	listing, err := exec.CommandContext(t.Context(), "go", "list", "-f",
		`{{.ImportPath}};{{join .Imports " "}};{{join .Deps " "}}`, "../../...").Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, rule := range rules {
		from, to, applied := regexp.MustCompile(rule.from), regexp.MustCompile(rule.to), false
		for line := range strings.Lines(strings.ReplaceAll(string(listing), module, "")) {
			fields := strings.Split(line, ";")
			name, imports := fields[0], fields[1]
			if !from.MatchString(name) || rule.except != "" && regexp.MustCompile(rule.except).MatchString(name) {
				continue
			}
			if applied = true; rule.deep {
				imports = fields[2]
			}
			for imported := range strings.FieldsSeq(imports) {
				if to.MatchString(imported) {
					t.Errorf("%s imports %s, but %s", name, imported, rule.why)
				}
			}
		}
		if !applied {
			t.Errorf("no package matches %s", rule.from)
		}
	}
}

// core lists the packages of internal/core in order. Each imports only those before it.
var core = strings.Fields(`notify speed fleet definition reason availability sched/queue sched/mix sched commit usage
	liveness placement move quota work plugins dispatch assign access request restore explain views control`)

func TestTheCoreCallsOneWayAndOnePackageWritesPlacements(t *testing.T) {
	const root = "../../internal/core/"
	imported := regexp.MustCompile(`"` + module + `internal/core/(.*)"`)
	writes, writers := regexp.MustCompile(`\.Placements\.(Put|Edit|Delete)\(`), map[string]bool{}
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") {
			return err
		}
		name := strings.TrimPrefix(filepath.Dir(path), root)
		source, err := os.ReadFile(path)
		for _, match := range imported.FindAllSubmatch(source, -1) {
			if slices.Index(core, string(match[1])) >= slices.Index(core, name) {
				t.Errorf("%s imports %s, which is not listed before its own package", path, match[1])
			}
		}
		if writes.Match(source) {
			writers[name] = true
		}
		return err
	})
	if err != nil || len(writers) != 1 || !writers["placement"] {
		t.Errorf("placements are written by %v (%v)", writers, err)
	}
}
