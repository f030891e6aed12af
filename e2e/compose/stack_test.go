//go:build linux

// Package compose tests deploy/compose on a real Docker engine. It reads real load, so it wants the machine to itself.
package compose

import (
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/modules/compose"
)

const (
	root = "../.."
	// The files are named from the repository's root.
	rootFile    = "compose.yaml"
	mainFile    = "deploy/compose/compose.yaml"
	clusterFile = "deploy/compose/cluster.yaml"
	gpuFile     = "deploy/compose/gpu.yaml"
	networkFile = "e2e/compose/testdata/network.yaml"

	// patience is only ever used up by a test that fails.
	patience = 90 * time.Second
	// Most looks start a process in a container, which a member takes for its owner's work.
	pollEvery = 500 * time.Millisecond
)

// stack is the compose project under a name, an image and ports of its own, so that a developer's fleet is left alone.
type stack struct {
	t       *testing.T
	name    string
	files   []string
	project *compose.DockerCompose
}

func newStack(t *testing.T) *stack {
	// The reaper's image cannot be pulled everywhere, and it would take the volumes that outlive a down.
	t.Setenv("TESTCONTAINERS_RYUK_DISABLED", "true")
	testcontainers.SkipIfProviderIsNotHealthy(t)
	s := &stack{t: t, name: "sublet-test-" + strings.ToLower(rand.Text()[:8])}
	t.Setenv("SUBLET_IMAGE", s.name)
	t.Setenv("SUBLET_NATS_PORT", "0")
	t.Setenv("SUBLET_JAEGER_PORT", "0")
	t.Setenv("SUBLET_DASHBOARD_PORT", "0")
	t.Setenv("SUBLET_TEST_NETWORK", s.name)
	s.run("docker network create " + s.name)
	t.Cleanup(func() {
		if t.Failed() {
			for _, line := range []string{"docker compose ps --all", "docker compose logs --tail 60", admin + "events"} {
				output, _ := s.try(line)
				t.Logf("%s\n%s", line, output)
			}
		}
		s.files = []string{mainFile, clusterFile, networkFile}
		s.run("docker compose --profile cli down --volumes --remove-orphans --timeout 1 && docker network rm " + s.name +
			" && docker image rm " + s.name)
	})
	return s
}

func (s *stack) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// up returns once every service is healthy.
func (s *stack) up(files ...string) {
	s.t.Helper()
	s.files = slices.Concat(files, []string{networkFile})
	var paths []string
	for _, file := range s.files {
		paths = append(paths, filepath.Join(root, file))
	}
	project, err := compose.NewDockerComposeWith(compose.StackIdentifier(s.name), compose.WithStackFiles(paths...))
	s.must(err)
	s.project = project
	s.must(project.WithOsEnv().Up(s.t.Context(), compose.Wait(true)))
}

// down keeps the volumes.
func (s *stack) down() {
	s.t.Helper()
	s.must(s.project.Down(s.t.Context()))
	s.must(s.project.Close())
}

func (s *stack) container(service string) *testcontainers.DockerContainer {
	s.t.Helper()
	container, err := s.project.ServiceContainer(s.t.Context(), service)
	s.must(err)
	return container
}

// command is a line as a user would type it.
func (s *stack) command(ctx context.Context, line string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "sh", "-c", line)
	cmd.Dir, cmd.Env =
		root, append(os.Environ(), "COMPOSE_PROJECT_NAME="+s.name, "COMPOSE_FILE="+strings.Join(s.files, ":"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// try returns a line's stdout, followed by its stderr if it fails.
func (s *stack) try(line string) (string, error) {
	// Not the test's context, which has ended by the time of the clean-up.
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var stderr strings.Builder
	cmd := s.command(ctx, line)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return string(stdout) + stderr.String(), err
	}
	return string(stdout), nil
}

func (s *stack) run(line string) string {
	s.t.Helper()
	output, err := s.try(line)
	if err != nil {
		s.t.Fatalf("%s: %v\n%s", line, err, output)
	}
	return output
}

// start runs a line in the background until the test ends, and returns a way to read what it has printed.
func (s *stack) start(line string) (output func() string) {
	s.t.Helper()
	log, err := os.CreateTemp(s.t.TempDir(), "")
	s.must(err)
	defer log.Close()
	cmd := s.command(s.t.Context(), line)
	cmd.Stdout, cmd.Stderr = log, log
	s.must(cmd.Start())
	s.t.Cleanup(func() { _ = cmd.Wait() }) // It has been killed, unless it had ended.
	return func() string {
		text, err := os.ReadFile(log.Name())
		s.must(err)
		return string(text)
	}
}

// await waits until look passes. What it last saw explains a failure.
func (s *stack) await(what string, look func() (saw string, ok bool)) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(pollEvery) {
		saw, ok := look()
		if ok {
			return
		}
		if time.Now().After(deadline) {
			s.t.Fatalf("gave up waiting for %s, having seen:\n%s", what, saw)
		}
	}
}

func (s *stack) awaitText(text string, read func() string) {
	s.t.Helper()
	s.await(text, func() (string, bool) {
		saw := read()
		return saw, strings.Contains(saw, text)
	})
}

// documented returns a line that a page of the manual must show.
func (s *stack) documented(page, line string) string {
	s.t.Helper()
	manual, err := os.ReadFile(filepath.Join(root, "docs", page))
	s.must(err)
	if !strings.Contains(string(manual), line) {
		s.t.Errorf("the manual does not show: %s", line)
	}
	return line
}
