//go:build linux

package setups

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/sublet/sublet/internal/content"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

func TestWhichEditsASetupDependsOn(t *testing.T) {
	for _, c := range []struct {
		setup, edit string
		depends     bool
	}{
		{"cat b; echo src/*.txt; mkdir made", "echo new >train.py", false},
		{"sh quiet.sh; cat README.md", "echo new >train.py", false},
		{"cp -r src copy; date -u; echo asctime", "echo new >train.py", false},
		{"n=tra; cp -ur ${n}in.py b", "echo new >train.py", true},
		{"ls -lR >listing", "echo new >train.py", true},
		{"n=train; if test $n.py -nt b; then touch made; fi", "echo new >train.py", true},
		{"sh sizes.sh", "echo new >train.py", true},
		{"cat sizes.py", "echo new >train.py", true},
		{"test -s train.py", "echo new >train.py", true},
		{"echo *.py", "echo new >train.py", true},
		{"test -s link", "echo new >src/a", true},
		{"n=tra; cat ${n}in.py", "echo new >train.py", true},
		{"cat src/a", "echo new >src/a", true},
		{"cat link", "echo new >src/a", true},
		{"ln src/a other", "echo new >src/a", true},
		{"mv src moved", "echo new >src/a", true},
		{"rm b", "echo new >b", true},
		{"echo mine >b", "echo new >b", true},
		{"cat Makefile", "echo new >b", true},
		{"true", "touch added", true},
		{"true", "rm b", true},
		{"true", "chmod +x b", true},
		{"true", ": >b", true},
	} {
		var manifests []*pb.Manifest
		run := func(dir, script string) {
			if output, err := exec.CommandContext(t.Context(), "sh", "-ec", "cd "+dir+"; "+script).CombinedOutput(); err != nil {
				t.Fatalf("%s: %v: %s", script, err, output)
			}
		}
		scan := func(dir string) {
			scanned, err := content.NewTree(dir).Scan(t.Context(), content.ScanOptions{})
			if err != nil {
				t.Fatal(err)
			}
			manifests = append(manifests, scanned.Manifest)
		}
		work, local := filepath.Join(t.TempDir(), "work"), filepath.Join(t.TempDir(), "local")
		if err := errors.Join(os.Mkdir(work, 0o755), os.Mkdir(local, 0o755)); err != nil {
			t.Fatal(err)
		}
		const shipped = "mkdir src; echo a >src/a; echo b >b; echo all: >Makefile; ln -s src/a link; " +
			"echo old >train.py; echo 'make train.py' >README.md; echo '# make train.py' >quiet.sh; " +
			"echo 'du -b . >sizes' >sizes.sh; echo 'sum(map(os.path.getsize, os.listdir()))' >sizes.py; "
		run(work, shipped)
		scan(work)
		run(local, shipped+c.edit)
		scan(local)
		watch := watchInputs(work, manifests[0])
		run(work, c.setup)
		used := watch.inputs(work, &pb.Spec{Setup: []string{"sh", "-c", c.setup}}, manifests[0])
		watch.close()
		scan(work)
		if got := withEdits(manifests[2], manifests[0], manifests[1], used) == nil; got != c.depends {
			t.Errorf("%+v: got %v, having used %q", c, got, used)
		}
	}
}
