package sim

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func FuzzTraces(f *testing.F) {
	f.Add("name,0,300\na,10,20\n")
	f.Add("; MaxProcs: 4\n1 0 0 10 2 -1 -1 2 20 -1 1 1 1 1 1 1 -1 -1\n")
	f.Add("sn;cpu_milli;memory_mib;gpu;model\r\nn1;32000;1024;2;T4\r\n")
	f.Add("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1000,512,1,500,\n")
	f.Add("run_id,created_at,started_at,completed_at\n1,2024-01-01T00:00:00Z,2024-01-01T00:01:00Z,2024-01-01T00:02:00Z\n")
	path := filepath.Join(f.TempDir(), "trace")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		_, errLoad := readLoad(path)
		_, errLog := ReadSWF(path, 0)
		_, errNodes := readNodes(path)
		_, errPods := readPods(path)
		_, errJobs := ReadCIHistory(path, "")
		for _, err := range []error{errLoad, errLog, errNodes, errPods, errJobs} {
			if err != nil && !strings.Contains(err.Error(), path) {
				t.Errorf("the error does not name the file: %v", err)
			}
		}
	})
}
