package bring

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sublet/sublet/internal/content"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/oci"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// machine is a submitter's. In all its texts, ~ is its user's home. The project is ~/project.
type machine struct {
	*testing.T
	home          string
	architectures []string
}

const site = "/lib/python3.12/site-packages/"

func newMachine(t *testing.T) *machine {
	m := &machine{T: t, home: home.Resolve(t.TempDir())}
	t.Setenv("HOME", m.home)
	m.activate("", "")
	m.write(map[string]string{
		"project/train.py": "", "project/job.sh": "python train.py",
		"conda/conda-meta/history": "", "conda/condabin/conda": "", "conda/bin/python": "", "conda/pkgs/cached": "",
		"conda/.condarc": "", "conda/envs/vision/conda-meta/x.json": "", "conda/envs/vision/bin/python": "",
		"pythons/3.12.1/bin/python3.12": "", "pythons/3.12.1/lib/python3.12/os.py": "", "pythons/3.12.1/share/notes": "",
		"pythons/3.12.1" + site + "unshared.py": "", "pythons/3.12": "-> 3.12.1",
	})
	return m
}

func (m *machine) write(files map[string]string) {
	for name, text := range files {
		path, text := filepath.Join(m.home, name), strings.ReplaceAll(text, "~", m.home)
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if target, ok := strings.CutPrefix(text, "-> "); ok && err == nil {
			err = os.Symlink(target, path)
		} else if err == nil {
			err = os.WriteFile(path, []byte(text), 0o755)
		}
		if err != nil {
			m.Fatal(err)
		}
	}
}

func (m *machine) venv(dir string) {
	m.write(map[string]string{
		dir + "/pyvenv.cfg": "home = ~/pythons/3.12/bin\n", dir + "/bin/python": "-> ~/pythons/3.12/bin/python3.12",
		dir + site + "numpy.py": "", dir + "/pip.conf": "",
	})
}

func (m *machine) activate(variable, dir string) {
	m.Setenv("CONDA_PREFIX", "")
	m.Setenv("VIRTUAL_ENV", "")
	if m.Setenv("PATH", "/usr/bin:/bin"); variable != "" {
		m.Setenv(variable, filepath.Join(m.home, dir))
		m.Setenv("PATH", filepath.Join(m.home, dir, "bin")+":/usr/bin:/bin")
	}
}

func task(command ...string) *pb.Definition {
	return &pb.Definition{Spec: &pb.Spec{Command: command}, Task: &pb.Task{}}
}

// plan makes a dry run, which reads all and sends nothing.
func (m *machine) plan(def *pb.Definition, request Request) (*Plan, error) {
	request.Dir, request.Workdir, request.DryRun = m.home+"/project", m.home+"/project", true
	for i, text := range request.Data {
		request.Data[i] = strings.ReplaceAll(text, "~", m.home)
	}
	versions := []*pb.DataVersion{
		{Number: 1, Layer: &pb.Layer{Kind: fleet.DataLayer, Path: "/old"}},
		{Number: 2, Layer: &pb.Layer{Kind: fleet.DataLayer, Path: "/new"}},
	}
	p, err := NewPlan(m.Context(), Fleet{
		Home:   home.Home(m.home + "/state"),
		Status: func(context.Context) (*pb.Status, error) { return &pb.Status{Architectures: m.architectures}, nil },
		DataSets: func(context.Context) ([]*pb.DataSet, error) {
			return []*pb.DataSet{{Name: "cifar", Versions: versions}}, nil
		},
	}, def, request)
	if err != nil {
		return nil, err
	}
	return p, p.Send(m.Context())
}

// paths returns where a definition's layers are, or why it has none.
func (m *machine) paths(def *pb.Definition, request Request) string {
	if _, err := m.plan(def, request); err != nil {
		return err.Error()
	}
	var paths []string
	for _, layer := range def.GetSpec().GetLayers() {
		paths = append(paths, layer.GetPath())
	}
	return strings.Join(paths, " ")
}

// files returns all that would be sent, by where a guest would see it.
func (m *machine) files(def *pb.Definition, request Request) (*Plan, map[string]string) {
	p, err := m.plan(def, request)
	if err != nil {
		m.Fatal(err)
	}
	files := map[string]string{}
	for _, it := range p.items {
		_, errChunks := it.held.Chunks()
		manifest, _, err := content.Fetch(m.Context(), content.Reader(it.held.Read), it.layers[0].GetManifest())
		if err != nil || errChunks != nil {
			m.Fatal(err, errChunks)
		}
		for _, e := range manifest.GetEntries() {
			text := string(e.GetTarget())
			for _, chunk := range e.GetChunks() {
				text += string(it.held.Read(content.HashOf(chunk.GetHash())))
			}
			if e.GetKind() != pb.EntryKind_ENTRY_KIND_DIRECTORY {
				files[filepath.Join(it.layers[0].GetPath(), string(e.GetPath()))] = text
			}
		}
	}
	return p, files
}

func (m *machine) text(value any) string { return strings.ReplaceAll(fmt.Sprint(value), m.home, "~") }

func (m *machine) want(got any, want string) {
	m.Helper()
	if m.text(got) != want {
		m.Errorf("got  %s\nwant %s", m.text(got), want)
	}
}

func (m *machine) wantPart(got any, want string) {
	m.Helper()
	if !strings.Contains(m.text(got), want) {
		m.Errorf("%q lacks %q", m.text(got), want)
	}
}

func TestWhichEnvironmentComesAlong(t *testing.T) {
	m := newMachine(t)
	const vision, own = "~/conda/envs/vision", "~/project/.venv ~/pythons/3.12.1"
	withSetup := func(setup string) *pb.Definition {
		def := task("python")
		def.Spec.Setup = []string{"sh", "-c", setup}
		return def
	}
	m.want(m.paths(task("python"), Request{}), "")
	m.wantPart(m.paths(task("python"), Request{Environment: "~/pythons"}), "is no conda, pixi or virtual environment")

	m.activate("CONDA_PREFIX", "conda")
	m.want(m.paths(task("true"), Request{}), "")
	m.want(m.paths(task("sh", "job.sh"), Request{}), "~/conda")
	m.want(m.paths(withSetup("pip install x"), Request{}), "")
	_, files := m.files(task("python"), Request{})
	m.want(files, "map[~/conda/bin/python: ~/conda/condabin/conda:]")

	m.venv("project/.venv")
	m.want(m.paths(task("true"), Request{}), own)
	m.want(m.paths(withSetup("make"), Request{}), own)
	m.want(m.paths(withSetup("python -m venv .venv"), Request{}), "")

	m.activate("CONDA_PREFIX", "conda/envs/vision")
	m.want(m.paths(task("true"), Request{}), vision)
	m.want(m.paths(withSetup("pip install x"), Request{}), vision)
	m.want(m.paths(task("true"), Request{Environment: "none"}), "")
	m.wantPart(m.paths(task("true"), Request{Environment: "A=b"}), "variables go in env")
	m.want(m.paths(task("true"), Request{Environment: ".venv"}), own)
	m.want(m.paths(&pb.Definition{Spec: &pb.Spec{Command: []string{"redis-server"}}}, Request{}), "")
	m.want(m.paths(&pb.Definition{Spec: &pb.Spec{Command: []string{"python"}}}, Request{}), vision)
}

func TestOnlyActivationsVariablesTravelAndNoSecret(t *testing.T) {
	m := newMachine(t)
	m.write(map[string]string{
		"conda/envs/vision/conda-meta/state": `{"env_vars": {"MODE": "fast", "MINE": "theirs", "HF_TOKEN": "hidden-1"}}`,
		"conda/envs/vision/etc/conda/activate.d/a.sh": `echo hello; export LIBS=$CONDA_PREFIX/lib:$OF_THE_SHELL
			export PATH=$CONDA_PREFIX/tools:$PATH DATABASE=postgres://me:hidden-2@db TOKENIZERS_PARALLELISM=false`,
	})
	m.activate("CONDA_PREFIX", "conda/envs/vision")
	t.Setenv("OF_THE_SHELL", "hidden-3")
	def := task("python")
	def.Spec.Env = map[string]string{"MINE": "mine"}
	p, files := m.files(def, Request{})
	m.want(def.GetSpec().GetEnv(), "map[CONDA_DEFAULT_ENV:vision CONDA_PREFIX:~/conda/envs/vision "+
		"LIBS:~/conda/envs/vision/lib: MINE:mine MODE:fast TOKENIZERS_PARALLELISM:false]")
	m.want(def.GetSpec().GetLayers()[0].GetSearchPath(), "[~/conda/envs/vision/tools ~/conda/envs/vision/bin]")
	m.wantPart(p.Warnings, "activation sets DATABASE, which looks like a secret")
	m.wantPart(p.Warnings, "--secret HF_TOKEN")
	if sent := fmt.Sprint(def, files, p.Warnings); strings.Contains(sent, "hidden") {
		t.Errorf("a secret is in %s", sent)
	}
}

func TestScriptsOfAnEnvironmentThatWasOnlyFoundAreNotRun(t *testing.T) {
	m := newMachine(t)
	m.venv("project/.venv")
	m.write(map[string]string{"project/.venv/bin/activate": "export RAN=yes"})
	for environment, want := range map[string]string{"": "", ".venv": "yes"} {
		def := task("python")
		m.files(def, Request{Environment: environment})
		m.want(def.GetSpec().GetEnv()["RAN"], want)
	}
}

func TestScriptsThatAreNotRunLoseTheirSecretsToo(t *testing.T) {
	m := newMachine(t)
	m.venv("project/.venv")
	m.write(map[string]string{
		"project/.venv/bin/activate":      "export MODE=generously API_KEY=hidden-1\n# export DB='x://me:hidden-2@db'",
		"project/.venv/bin/activate.fish": `set -gx HF_TOKEN "hidden-3"`,
		"project/.venv/bin/postactivate":  `export PASSWORD="hidden 4" OTHER_TOKEN="$HF_TOKEN"`,
	})
	_, files := m.files(task("python"), Request{})
	m.want(files[m.home+"/project/.venv/bin/activate"], "export MODE=generously API_KEY=''\n# export DB=''")
	m.want(files[m.home+"/project/.venv/bin/activate.fish"], "set -gx HF_TOKEN ''")
	m.want(files[m.home+"/project/.venv/bin/postactivate"], `export PASSWORD='' OTHER_TOKEN="$HF_TOKEN"`)
}

func TestAFoundEnvironmentBringsOnlyPython(t *testing.T) {
	m := newMachine(t)
	m.venv("project/.venv")
	m.write(map[string]string{
		".ssh/id": "hidden-1", ".ssh/tool.py": "hidden-2", ".aws/keys": "API_KEY=generously hidden-3",
		"letters/bank": "hidden-4", "letters/sort.py": "", "tool/setup.py": "", "tool/src/tool/a.py": "shown-1",
		".cache/uv/archive-v0/x/table": "shown-2", "project/keys": "-> ~/.ssh",
		"project/.venv" + site + "a.pth": "~/.ssh\n~/project/keys\n~/letters\n~/tool/src\n",
		"project/.venv" + site + "id.py": "-> ~/.ssh/id", "project/.venv" + site + "b.py": "-> ~/letters/bank",
		"project/.venv" + site + "table":  "-> ~/.cache/uv/archive-v0/x/table",
		"project/.venv/bin/activate.fish": "-> ~/.aws/keys",
	})
	p, files := m.files(task("python"), Request{})
	if strings.Contains(m.text(files), "hidden-") {
		t.Errorf("it would send %s", m.text(files))
	}
	m.wantPart(files, "shown-1")
	m.wantPart(files, "shown-2")
	m.wantPart(p.Warnings, "~/.ssh, which stays here: it is hidden in your home")
	m.wantPart(p.Warnings, "~/letters, which stays here: it is not the source")
}

func TestAFoundEnvironmentsInterpreterIsHiddenOnlyInAStore(t *testing.T) {
	for dir, want := range map[string]string{".private": "", ".pyenv/versions/3": "~/project/.venv ~/.pyenv/versions/3"} {
		m := newMachine(t)
		m.write(map[string]string{
			dir + "/bin/python3.12": "", dir + "/lib/python3.12/os.py": "", "project/.venv/pyvenv.cfg": "",
			"project/.venv/bin/python": "-> ~/" + dir + "/bin/python3.12", "project/.venv" + site + "a.py": "",
		})
		m.want(m.paths(task("python"), Request{}), want)
	}
}

func TestAnEnvironmentThatIsTheHomeDirectoryStays(t *testing.T) {
	m := newMachine(t)
	m.venv(".")
	m.activate("VIRTUAL_ENV", ".")
	m.wantPart(m.paths(task("python"), Request{}), "holds all of your home directory")
}

func TestVirtualEnvironmentTakesItsInterpreterAndEditableInstalls(t *testing.T) {
	m := newMachine(t)
	m.venv("env")
	m.write(map[string]string{
		"env" + site + "a.pth": "import os\n~/a\n~/d/src\n~/project\n~\n~/gone\n", "env" + site + "b.egg-link": "~/b\n.",
		"env" + site + "__editable___c_finder.py": "MAPPING = {'c': '~/c/c', 'v': '~/project/vendor/v'}",
		"b/b.py": "", "c/c.py": "", "d/setup.py": "", "d/.gitignore": ".env", "d/src/d.py": "", "d/src/.env": "",
	})
	m.activate("VIRTUAL_ENV", "env")
	p, _ := m.files(task("python"), Request{})
	m.wantPart(p.Warnings, "imports from ~, which holds your keys and stays here")

	m.write(map[string]string{
		"a/.gitignore": "*.so\n.env\ndata\n", "a/a.py": "", "a/fast.so": "", "a/.env": "", "a/data/x.so": "",
		"project/.gitignore": "vendor\n*.so\n", "project/vendor/v/v.py": "",
	})
	def := task("python")
	_, files := m.files(def, Request{})
	m.want(files[m.home+"/env/bin/python"], "~/pythons/3.12.1/bin/python3.12")
	m.want(files[m.home+"/env/pyvenv.cfg"], "home = ~/pythons/3.12.1/bin\n")
	var others []string
	for name := range files {
		if !strings.HasPrefix(name, m.home+"/env/lib") {
			others = append(others, name)
		}
	}
	slices.Sort(others)
	m.want(others, "[~/a/.gitignore ~/a/a.py ~/a/fast.so ~/b/b.py ~/c/c.py ~/d/src/d.py ~/env/bin/python "+
		"~/env/pyvenv.cfg "+
		"~/project/vendor/v/v.py ~/pythons/3.12.1/bin/python3.12 ~/pythons/3.12.1/lib/python3.12/os.py]")
	code := CodeBeside(m.home+"/project", def.GetSpec().GetLayers())
	m.want([]bool{code.Needed("fast.so"), code.Needed(".env"), code.Covered("vendor/v")}, "[true false true]")
}

func TestEnvironmentThatCannotTravelIsBuiltFromItsLockFile(t *testing.T) {
	m := newMachine(t)
	m.architectures = []string{"other"}
	m.venv("project/.venv")
	p, _ := m.files(task("python"), Request{})
	m.wantPart(p.Warnings, "there is no shipped uv.lock or")
	m.wantPart(m.paths(task("python"), Request{Environment: ".venv"}), "which no member runs")

	m.write(map[string]string{"project/requirements.txt": "-r more/base.txt\n", "project/more/base.txt": "numpy"})
	def, unrelated := task("python"), task("true")
	p, files := m.files(def, Request{})
	m.wantPart(p.Warnings, "each member builds its own from requirements.txt with uv")
	m.want([]any{files, def.GetSpec().GetSetupInputs()}, "[map[] [requirements.txt more/base.txt uv.toml]]")
	m.files(unrelated, Request{})
	m.want(unrelated.GetSpec().GetSetup(), "[]")
}

func TestWhereDataIsShown(t *testing.T) {
	m := newMachine(t)
	m.write(map[string]string{
		"sets/a/x": "", "project/inside/x": "", "project/out": "-> ~/sets", "project/alias": "-> inside", "project/a:b": "",
	})
	for text, want := range map[string]string{
		"~/sets/a": "~/sets/a", "inside/": "~/project/inside", "../sets/a/x:/data/x": "/data/x", "a:b": "~/project/a:b",
		"~/sets:in": "~/project/in", "out/a": "~/project/out/a ~/sets/a", "alias": "~/project/inside",
		"cifar": "/new", "cifar@1": "/old", "cifar@1:data": "~/project/data",
	} {
		m.want(m.paths(task("true"), Request{Data: []string{text}}), want)
	}
	for text, want := range map[string]string{
		"": "it is empty", "./gone": "there is no ~/project/gone", "cifra": `did you mean "cifar"?`,
		"cifar@3": "has no version 3", "~": "with its keys", ".": "is the working directory", "inside:ro": "always read-only",
		"inside:/usr": "needs its own /usr/bin", "inside:/proc/x": "needs its own /proc", "/dev/null:/x": "neither a file",
	} {
		m.wantPart(m.paths(task("true"), Request{Data: []string{text}}), want)
	}
	def := task("true")
	m.files(def, Request{Data: []string{"inside:/data", "out/a"}})
	code := CodeBeside(m.home+"/project", def.GetSpec().GetLayers())
	m.want([]bool{code.Covered("inside"), code.Covered("out"), code.Covered("train.py")}, "[true true false]")
	def = task("true")
	m.files(def, Request{Data: []string{"~/sets"}})
	code = CodeBeside(m.home+"/project", def.GetSpec().GetLayers())
	m.want([]bool{code.Covered("out"), code.Shows("out"), code.Shows("alias")}, "[false true false]")
}

func TestImageSaysHowWorkIsRun(t *testing.T) {
	m := newMachine(t)
	config := oci.Config{
		WorkingDir: "/app", Entrypoint: []string{"./enter"}, Cmd: []string{"serve"},
		Env: []string{"PATH=/app/bin", "A=image", "B=image", "HOME=/root", "a.b=c"},
	}
	for want, def := range map[string]*pb.Definition{
		"[[] [/app/enter serve] /app]": task(), "[[/app/enter] [ls] ]": task("ls"),
	} {
		def.Spec.Env = map[string]string{"A": "user"}
		p, layer := &Plan{def: def, request: Request{Workdir: "/project"}}, &pb.Layer{}
		m.want(p.runAs(config, layer), "<nil>")
		m.want([]any{def.GetSpec().GetEntryPoint(), def.GetSpec().GetCommand(), layer.GetStartIn()}, want)
		m.want(def.GetSpec().GetEnv(), "map[A:user B:image PATH:/app/bin]")
	}
}
