//go:build linux

package main

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
)

// slurm is set up as its guide to high throughput advises, with MUNGE. Its node claims more cores than there are.
type slurm struct {
	*lab
	node *os.Process
}

const slurmConfig = `
ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=DIR/munge
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/spool
SlurmctldPidFile=DIR/controller.pid
SlurmdPidFile=DIR/node.pid
SlurmctldDebug=error
SlurmdDebug=error
MailProg=/bin/true
AccountingStorageType=accounting_storage/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=10
MaxArraySize=100000
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=64
PartitionName=all Nodes=ALL Default=YES
`

func newSlurm(l *lab) system {
	l.env = []string{"SLURM_CONF=" + l.write("slurm.conf", strings.ReplaceAll(slurmConfig, "DIR", l.dir))}
	must(os.Chmod(l.write("key", rand.Text()+rand.Text()), 0o600))
	l.daemon("munge", "/usr/sbin/munged", "--foreground", "--force", "--num-threads", "10", "--socket", l.path("munge"),
		"--key-file", l.path("key"),
		"--pid-file", l.path("munge.pid"), "--seed-file", l.path("munge.seed"))
	l.awaitOutput("MUNGE:", 1, "munge", "--no-input", "--socket", l.path("munge"))
	l.daemon("controller", "/usr/sbin/slurmctld", "-D")
	s := &slurm{l, l.daemon("node", "/usr/sbin/slurmd", "-D")}
	l.awaitOutput("idle\n", 1, "sinfo", "--noheader", "--format", "%t")
	return s
}

func (s *slurm) submit(script string) []string { return []string{"srun", script} }

func (s *slurm) array(indexes, command string) {
	s.run("sbatch", "--array", indexes, "--output", "/dev/null", "--wrap", "exec "+command)
}

func (s *slurm) noOps(count int) {
	s.array(fmt.Sprintf("1-%d%%8", count), "true")
	s.awaitOutput("\n", 0, "squeue", "--noheader")
}

func (s *slurm) sleep(count int) { s.array(fmt.Sprint("1-", count), "sleep "+sleepFor) }

func (s *slurm) agent() []int { return []int{s.node.Pid} }
