//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
)

// nomad has one server, which is quickest, until it has to outlive one.
// It runs raw_exec tasks, with neither TLS nor ACLs.
type nomad struct {
	*lab
	binary    string
	processes map[int]*os.Process
	jobs      int
}

const (
	firstClient, secondClient, lastClient = 3, 4, 23
	// clientMHz is what a client is said to have, so that work can be sized to run eight at a time.
	clientMHz = 8000
)

const nomadAgent = `
name = "n%[1]d"
data_dir = "%[2]s"
bind_addr = "127.0.0.1"
log_level = "WARN"
disable_update_check = true
ports {
  http = 2%03[1]d6
  rpc = 2%03[1]d7
  serf = 2%03[1]d8
}
advertise {
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}
consul {
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
`

const nomadServer = `
server {
  enabled = true
  bootstrap_expect = %d
  heartbeat_grace = "1h"
  server_join { retry_join = ["127.0.0.1:20008", "127.0.0.1:20018", "127.0.0.1:20028"] }
}
autopilot {
  cleanup_dead_servers = false
  server_stabilization_time = "1s"
}
`

const nomadClient = `
client {
  enabled = true
  servers = ["127.0.0.1:20007"]
  network_interface = "lo"
  cpu_total_compute = %d
  memory_total_mb = 1000000
  gc_max_allocs = 100000
  gc_disk_usage_threshold = 99
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist" = "raw_exec"
  }
}
plugin "raw_exec" {
  config { enabled = true }
}
`

func newNomad(l *lab) system {
	n := &nomad{
		lab: l, binary: l.write("nomad", string(value(os.ReadFile(tool("nomad/bin/nomad"))))),
		processes: map[int]*os.Process{},
	}
	// As root it would make cgroups, which no namespace takes away again.
	l.user, l.env = &syscall.Credential{Uid: nobody, Gid: nobody}, []string{"NOMAD_ADDR=" + nomadAPI, "HOME=" + l.dir}
	n.found()
	return n
}

// found waits for the server's keys, since a client that comes before them backs off for a long time.
func (n *nomad) found() {
	n.start(0, fmt.Sprintf(nomadServer, 1))
	n.awaitOutput("active", 1, n.binary, "operator", "root", "keyring", "list", "-address", "http://127.0.0.1:20006")
	n.addClient(firstClient, clientMHz)
}

// Commands go through the first client, which outlives any server.
const nomadAPI = "http://127.0.0.1:20036"

func (n *nomad) start(number int, role string) {
	name := fmt.Sprint("n", number)
	n.processes[number] = n.daemon(name, n.binary, "agent", "-config",
		n.write(name+".hcl", fmt.Sprintf(nomadAgent, number, n.path(name))+role))
}

func (n *nomad) get(path string, into any) bool {
	response, err := http.DefaultClient.Do(
		value(http.NewRequestWithContext(context.Background(), http.MethodGet, nomadAPI+"/v1/"+path, nil)))
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK && json.NewDecoder(response.Body).Decode(into) == nil
}

func (n *nomad) addClient(number, mhz int) {
	if n.processes[number] == nil {
		n.start(number, fmt.Sprintf(nomadClient, mhz))
	}
	n.await("a client to be ready", func() bool {
		var nodes []struct{ Name, Status string }
		n.get("nodes", &nodes)
		return strings.Contains(fmt.Sprint(nodes), fmt.Sprintf("{n%d ready}", number))
	})
}

// job returns the command line that submits one. Its group has these lines too.
func (n *nomad) job(kind string, count, mhz int, group string, command ...string) (name string, words []string) {
	n.jobs++
	name = fmt.Sprint("j", n.jobs)
	text := fmt.Sprintf(`job %q {
  type = %q
  group "g" {
    count = %d
    %s
    task "t" {
      driver = "raw_exec"
      kill_signal = "SIGTERM"
      config {
        command = %q
        args = %s
      }
      logs {
        max_files = 1
        max_file_size = 1
      }
      resources {
        cpu = %d
        memory = 10
      }
    }
  }
}`, name, kind, count, group, command[0], value(json.Marshal(command[1:])), mhz)
	return name, []string{n.binary, "job", "run", "-detach", n.write(name+".hcl", text)}
}

var onFirstClient = fmt.Sprintf("ephemeral_disk { size = 10 }\nconstraint {\nattribute = \"${node.unique.name}\"\n"+
	"value = \"n%d\"\n}", firstClient)

func (n *nomad) awaitJob(name, state string, count int) {
	n.await(fmt.Sprint(count, " of ", name, " to be ", state), func() bool {
		var job struct{ Summary map[string]map[string]int }
		return n.get("job/"+name+"/summary", &job) && job.Summary["g"][state] == count
	})
}

func (n *nomad) submit(script string) []string {
	_, words := n.job("batch", 1, 1, onFirstClient, script)
	return words
}

func (n *nomad) noOps(count int) {
	name, words := n.job("batch", count, clientMHz/8, onFirstClient, "/bin/true")
	n.run(words...)
	n.awaitJob(name, "Complete", count)
}

func (n *nomad) sleep(count int) {
	_, words := n.job("service", count, 1, onFirstClient, "/bin/sleep", sleepFor)
	n.run(words...)
}

func (n *nomad) agent() []int { return []int{n.processes[firstClient].Pid} }

func (n *nomad) serve(_ string, command []string) (move, end func()) {
	n.addClient(secondClient, clientMHz)
	const group = "ephemeral_disk {\nmigrate = true\nsticky = true\nsize = 1100\n}\nmigrate {\n" +
		"min_healthy_time = \"1ms\"\n}\nupdate { max_parallel = 0 }"
	name, words := n.job("service", 1, 1, group, "/bin/sh", "-c", "cd local && exec "+strings.Join(command, " "))
	n.run(words...)
	return func() {
		var node string
		n.await("it to run", func() bool {
			var allocations []struct{ NodeID, ClientStatus, DesiredStatus string }
			n.get("job/"+name+"/allocations", &allocations)
			for _, a := range allocations {
				if a.ClientStatus == "running" && a.DesiredStatus == "run" {
					node = a.NodeID
				}
			}
			return node != ""
		})
		n.run(n.binary, "node", "drain", "-enable", "-yes", node)
		n.awaitJob(name, "Running", 1)
		n.run(n.binary, "node", "eligibility", "-enable", node)
	}, func() { n.run(n.binary, "job", "stop", "-detach", name); n.awaitJob(name, "Running", 0) }
}

func (n *nomad) standBy() func() {
	for number := range 3 {
		if n.processes[number] == nil {
			n.start(number, fmt.Sprintf(nomadServer, 0))
		}
	}
	leader := 0
	n.await("three servers to be healthy", func() bool {
		var health struct {
			FailureTolerance int
			Servers          []struct {
				Name   string
				Leader bool
			}
		}
		n.get("operator/autopilot/health", &health)
		for _, server := range health.Servers {
			if server.Leader {
				leader = int(server.Name[1] - '0')
			}
		}
		return health.FailureTolerance == 1 && n.allAnswer()
	})
	return func() {
		must(n.processes[leader].Kill())
		delete(n.processes, leader)
	}
}

// allAnswer reports whether each server knows the leader.
// One that has just been started again counts as healthy before that.
func (n *nomad) allAnswer() bool {
	for number := range 3 {
		if _, err := n.try(n.binary, "node", "status", "-address",
			fmt.Sprintf("http://127.0.0.1:2%03d6", number)); err != nil {
			return false
		}
	}
	return true
}

// prepare starts afresh with one server. The clients that it places on are frozen, since starting so many tasks would
// take both cores. Each is a process of 100 MiB, so there are fewer of them than of sublet's.
func (n *nomad) prepare(each int) (count int, place func()) {
	count = each * (lastClient - firstClient)
	for number, p := range n.processes {
		must(p.Kill())
		delete(n.processes, number)
	}
	n.await("the old ones to end", func() bool { return len(named(n.binary+" agent")) == 0 })
	for _, name := range []string{"n0", "n3", "n4"} {
		must(os.RemoveAll(n.path(name)))
	}
	n.found()
	for number := secondClient; number <= lastClient; number++ {
		n.addClient(number, each)
		must(n.processes[number].Signal(syscall.SIGSTOP))
	}
	name, words := n.job("batch", count, 1,
		strings.Replace(onFirstClient, "value", "operator = \"!=\"\nvalue", 1), "/bin/true")
	return count, func() {
		n.run(words...)
		n.awaitJob(name, "Starting", count)
	}
}
