//go:build linux

package compose

import (
	"encoding/json"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"
)

type config struct {
	Name     string
	Volumes  any
	Services map[string]struct {
		Image       string
		Command     []string
		Healthcheck struct{ Test []string }
		Build       struct{ Args map[string]string }
		Deploy      struct {
			Resources struct {
				Reservations struct {
					Devices []struct {
						Driver    string
						DeviceIDs []string `json:"device_ids"`
					}
				}
			}
		}
	}
}

func load(t *testing.T, files ...string) (c config) {
	t.Helper()
	if exec.CommandContext(t.Context(), "docker", "compose", "version").Run() != nil {
		t.Skip("docker compose is not installed")
	}
	cmd := exec.CommandContext(t.Context(), "docker", "compose", "--profile", "cli", "--profile", "prometheus", "config",
		"--format", "json")
	cmd.Dir, cmd.Env, cmd.Stderr = root, append(os.Environ(), "COMPOSE_FILE="+strings.Join(files, ":")), t.Output()
	output, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(output, &c)
	}
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestRootFileIsTheSameProject(t *testing.T) {
	if got, want := load(t, rootFile), load(t, mainFile); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestEveryImageCanBeOverridden(t *testing.T) {
	for _, kind := range []string{"", "GO_", "BASE_", "NATS_", "CLI_", "JAEGER_", "PROMETHEUS_"} {
		t.Setenv("SUBLET_"+kind+"IMAGE", "mine")
	}
	services := load(t, mainFile, clusterFile).Services
	for name, service := range services {
		if service.Image != "mine" {
			t.Errorf("%s runs %s", name, service.Image)
		}
	}
	if args := services["bus"].Build.Args; args["GO_IMAGE"] != "mine" || args["BASE_IMAGE"] != "mine" {
		t.Errorf("the image is built with %v", args)
	}
}

func TestServicesAreProbedWhereTheyListen(t *testing.T) {
	services := load(t, mainFile).Services
	for name, serves := range map[string]string{"leader-a": "leader", "leader-b": "leader", "store": "store",
		"metrics": "metrics", "priority": "priority", "warmpool": "warmpool"} {
		command, probe := strings.Join(services[name].Command, " "), strings.Join(services[name].Healthcheck.Test, " ")
		if !strings.HasPrefix(command, "sublet serve "+serves+" ") || !strings.HasSuffix(command, "--http :8080") ||
			!strings.HasSuffix(probe, ":8080/readyz") {
			t.Errorf("%s runs %q, and is probed with %q", name, command, probe)
		}
	}
}

func TestGPUOverrideReservesOneForEachMember(t *testing.T) {
	t.Setenv("SUBLET_M1_GPU", "")
	t.Setenv("SUBLET_M2_GPU", "3")
	got := map[string]string{}
	for name, service := range load(t, mainFile, gpuFile).Services {
		for _, device := range service.Deploy.Resources.Reservations.Devices {
			got[name] += device.Driver + " " + strings.Join(device.DeviceIDs, ",")
		}
	}
	if want := map[string]string{"m1": "nvidia 0", "m2": "nvidia 3"}; !reflect.DeepEqual(got, want) {
		t.Errorf("reserved %v, want %v", got, want)
	}
}
