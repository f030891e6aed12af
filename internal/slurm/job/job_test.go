package job

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/returns"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func define(t *testing.T, line string) (*pb.Definition, error) {
	return defineJob(t, &Job{Script: "#!/bin/sh\n#SBATCH " + line + "\n", WorkDir: "/work"})
}

func defineJob(t *testing.T, j *Job) (*pb.Definition, error) {
	def := &pb.Definition{
		Program: &pb.Program{Keyspace: "ann"}, Spec: &pb.Spec{Needs: &pb.Needs{}, Stop: &pb.Stop{}, Env: map[string]string{}},
		Task: &pb.Task{}, Recipe: &pb.Recipe{Steps: []*pb.Step{{}}},
	}
	if _, err := j.ReadDirectives("job.sh", j.Script); err != nil {
		return nil, err
	}
	if _, err := j.Define(def); err != nil {
		return nil, err
	}
	if _, err := definition.Complete(def); err != nil {
		t.Errorf("%s: %v", j.Script, err)
	}
	return def, nil
}

func TestDirectivesBecomeNeeds(t *testing.T) {
	for line, want := range map[string]string{
		"-t 5":                                                "5m0s 0 0 0 ",
		"--time=0:61 -c4 --mem 100":                           "2m0s 4000 100 0 ",
		"--time 1:02:03 -n2 -c3 --mem-per-c=1gb":              "1h3m0s 6000 6144 0 ",
		"-t 1-2 --mem=9G --mem-per-gpu=2G -G 2":               "26h0m0s 0 4096 2 ",
		"-t 1-2:30 --gres=gpu # --gres=gpu:9":                 "26h30m0s 0 0 1 ",
		"-t infinite --gres gpu:a100":                         "0s 0 0 1 a100",
		"--gres=gpu:3090:2 --cpus-per-gpu=4":                  "0s 8000 0 2 3090",
		"--ntasks-per-node=4 --gpus-per-task=1":               "0s 4000 0 4 ",
		"-N 1-4 --mail-type=end,ALL --mem=0 -J '${SUBLET_X}'": "0s 0 0 0 ",
	} {
		def, err := define(t, line)
		needs := def.GetSpec().GetNeeds()
		got := fmt.Sprintf("%s %d %d %d %s", def.GetRecipe().GetTime().AsDuration(), needs.GetCpuMillis(),
			needs.GetMemoryBytes()/units.MiB, needs.GetGpus(), needs.GetGpuModel())
		if got != want || err != nil {
			t.Errorf("%s gave %q and %v", line, got, err)
		}
	}
}

func TestWhatCannotBeHonouredIsRefused(t *testing.T) {
	for line, want := range map[string]string{
		"-N 2": "job.sh:2: --nodes: a job has one node", "--gres=mps:1": "only resource is gpu", "--mem=1.5G": "not a size",
		"--time = 5": "not a time", "--me=1": "ambiguous", "--tme=1": "--time", "-J two words": "is no option",
		"-d aftercorr:1": "not supported", "-d afterok:1?afterok:2": "not supported", "--hold": "not supported",
		"-J 'open": "quotes", "-w a,b": "one node", "--export=A=1,2": "comma", "-c": "requires", "--signal=NONE": "no signal",
	} {
		if _, err := define(t, line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v", line, err)
		}
	}
}

func TestOnlyALongJobIsStoppedWithItsOwnSignal(t *testing.T) {
	for line, want := range map[string]string{"--signal=USR2@90 -t 5": "", "--signal=B:10 -t 60": "USR1", "-t 60": ""} {
		if def, err := define(t, line); err != nil || def.GetSpec().GetStop().GetSignal() != want {
			t.Errorf("%s gave %v and %v", line, def.GetSpec().GetStop(), err)
		}
	}
}

func TestCredentialsAreExportedOnlyByName(t *testing.T) {
	environ := []string{"LR=1", "SEED=2", "PATH=/x", "HF_TOKEN=t", "WANDB_API_KEY=k", "DB=pg://ann:pw@host/db"}
	for export, want := range map[string]string{
		"":                  "map[LR:1] [HF_TOKEN]",
		"NONE":              "map[] []",
		"ALL,LR=3":          "map[LR:3 SEED:2] [DB HF_TOKEN WANDB_API_KEY]",
		"HF_TOKEN,A=b=c,NO": "map[A:b=c HF_TOKEN:t] []",
	} {
		vars, withheld, err := exports(export, "train $LR ${HF_TOKEN} $PATH", environ)
		if got := fmt.Sprint(vars, withheld); got != want || err != nil {
			t.Errorf("--export=%s gave %s and %v", export, got, err)
		}
	}
}

// A job's srun writes straight to the job's log only if it works out the same name as the submitter's machine.
func TestPatternsMeanTheSameInsideAJob(t *testing.T) {
	logs := returns.Logs{Job: 12, Array: true, JobName: "a b*", User: "ann"}
	for _, pattern := range []string{"/%x/%A_%3a.%j", "/%%j %N-%u%t%n.%s", "/100%", "/%q'$(exit)"} {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", bare(namesScript)+"file_name "+quote(pattern)+" 0 batch")
		cmd.Env = []string{
			"SLURM_ARRAY_JOB_ID=12", "SLURM_ARRAY_TASK_ID=8", "SLURM_JOB_ID=12000000008", "SLURM_JOB_NAME=a b*",
			"SLURM_JOB_USER=ann", "SLURMD_NODENAME=m1",
		}
		if got, err := cmd.CombinedOutput(); string(got) != logs.Path(pattern, 8, "m1") || err != nil {
			t.Errorf("%s is %s inside, and %s outside: %v", pattern, got, logs.Path(pattern, 8, "m1"), err)
		}
	}
}
