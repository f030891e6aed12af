# The product is built without cgo, so that one binary runs on any Linux with glibc.
export CGO_ENABLED := 0
export PATH := $(CURDIR)/.tools:$(PATH)

# Property tests draw the same cases each time. With 0 they draw new ones.
export RAPID_SEED ?= 1

GO_TEST ?= go test
MODULES := . e2e bench
NATIVE_E2E = $(filter-out %/e2e %/chaos %/compose %/install %/screenshots %/training,$(shell go list ./e2e/...))

.PHONY: build demo release test test-unit test-unit-race test-long test-compose test-install test-gpu test-vm guards planted chaos race screenshots bench bench-peers lint fixture slurm-table generate generate-docs tools engine-tools clean

build:
	go build -o bin/sublet ./cmd/sublet

# With STAY=1 its dashboard stays open until Ctrl-C.
demo: build
	bin/sublet demo $(if $(STAY),--stay)

# Writes archives, Debian packages and their checksums into dist. Needs a git clone, GNU tar and dpkg-deb.
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
RELEASE_FLAGS ?= -trimpath
release:
	RELEASE_FLAGS='$(RELEASE_FLAGS)' deploy/release/build $(PLATFORMS)

# These read real load, and would take other tests for an owner.
ALONE := ^Test(Demo|RedisMoves.*)$$

test: $(if $(RACE),test-unit-race,test-unit)
	$(GO_TEST) -count=1 -parallel 6 -skip '$(ALONE)' ./e2e

test-unit:
	$(GO_TEST) ./...

# The detector would only slow these down. Two replay hours of virtual time on one goroutine each, and the third starts
# hundreds of copies of itself, each of which it would hold for a second at its exit.
UNRACED = $(shell go list ./internal/core/control ./internal/sim/faults ./services/member-agent/runtime/sandbox)

# Takes the place of test-unit, so that no test runs twice. Needs a C compiler.
test-unit-race:
	@CGO_ENABLED=1 GORACE=atexit_sleep_ms=0 $(GO_TEST) -race $(filter-out $(UNRACED),$(shell go list ./...))
	$(GO_TEST) $(UNRACED)

test-long:
	$(GO_TEST) -count=1 -p 2 -parallel 6 $(NATIVE_E2E)
	$(GO_TEST) -count=1 -run '$(ALONE)' ./e2e
	$(GO_TEST) -count=1 -parallel 4 -timeout 20m ./e2e/training

# Needs a Docker engine and `docker compose`.
test-compose:
	$(GO_TEST) -count=1 -timeout 20m ./e2e/compose

# Installs this machine's package and a clone outside the checkout, and runs the demo from each. Needs dpkg, and two idle cores.
test-install:
	$(GO_TEST) -count=1 -timeout 20m ./e2e/install

# Needs an idle NVIDIA card, and python3 with PyTorch.
test-gpu:
	$(GO_TEST) -tags gpu -count=1 -v -timeout 20m ./e2e/gpu

# Needs root, qemu-system-x86, debootstrap, socat and ssh. The disks that it makes stay in ~/.cache/sublet-vm.
test-vm:
	$(MAKE) release PLATFORMS=linux/amd64
	.ci/get-criu
	$(GO_TEST) -tags vm -count=1 -v -timeout 3h ./e2e/vm -deb $(CURDIR)/dist/*.deb

# Takes each guard out in turn, and checks that its tests notice. Needs root; GUARD picks by part of a name.
guards:
	go run ./e2e/trust/guards $(GUARD)

# Puts bugs in one at a time, and checks that the simulation of faults catches each.
planted:
	go run ./e2e/planted

# Needs root or user namespaces. The comment of package e2e/chaos says what it does.
SEED ?= 1
DURATION ?= 30s
chaos:
	$(GO_TEST) -count=1 -timeout 0 -v ./e2e/chaos -seed $(SEED) -duration $(DURATION)

# Needs a C compiler.
race:
	CGO_ENABLED=1 $(GO_TEST) -race ./...
	CGO_ENABLED=1 SUBLET_TEST_RACE=1 $(GO_TEST) -count=1 -p 1 -parallel 3 -timeout 30m ./e2e $(NATIVE_E2E)

# Every page of the dashboard, light, dark and on a phone. Needs Chromium.
screenshots:
	go test -count=1 -timeout 20m ./e2e/screenshots -out $(CURDIR)/bin/screenshots

bench: bench-peers
	go test -run '^$$' -bench . -benchtime 1x -timeout 2h ./bench

# Installs Slurm, Nomad and HTCondor, and measures sublet beside them. Needs root, Debian and micromamba.
bench-peers: build
	bench/peers/get
	go build -o bin/guest ./e2e/guest
	go run ./bench/peers

lint: tools
	for module in $(MODULES); do (cd $$module && golangci-lint run ./... && go vet -tags gpu,vm ./...) || exit 1; done
	GOOS=darwin go vet ./cmd/... ./client/...
	buf lint
	for fixture in e2e/formats/testdata/*; do buf breaking --against "$$fixture/messages.binpb" || exit 1; done
	buf format --diff --exit-code
	fresh=$$(mktemp -d) && buf generate --output "$$fresh" && diff -r -x '*.proto' "$$fresh/proto" proto; \
		status=$$?; rm -rf "$$fresh"; exit $$status

# Keeps what this release stores, for later ones to be tested on.
fixture: .tools/buf
	test -n "$(FORMAT)" && mkdir e2e/formats/testdata/$(FORMAT)
	go test -count=1 ./e2e/formats -run Earlier -record $(CURDIR)/e2e/formats/testdata/$(FORMAT)
	buf build --exclude-source-info --output e2e/formats/testdata/$(FORMAT)/messages.binpb

# Records what Debian's Slurm answers, for e2e/slurm to compare with. Needs root, and installs Slurm and MariaDB.
slurm-table:
	go test -c -o bin/slurm.test ./e2e/slurm
	cd e2e/slurm && ./with-slurm ../../bin/slurm.test -test.run SlurmsDo -record

generate: .tools/buf .tools/protoc-gen-go
	buf format --write
	buf generate
	@$(MAKE) --no-print-directory generate-docs

# Writes the reference and the JSON Schema.
generate-docs:
	go test -count=1 ./cmd/sublet -run GeneratedDocs -update

tools: .tools/buf .tools/protoc-gen-go .tools/golangci-lint .tools/nats

.tools/buf: TOOL := github.com/bufbuild/buf/cmd/buf@v1.75.0
.tools/protoc-gen-go: TOOL := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
.tools/golangci-lint: TOOL := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
.tools/nats: TOOL := github.com/nats-io/natscli/nats@v0.5.0
.tools/%:
	GOBIN=$(CURDIR)/.tools go install $(TOOL)

# All that .ci/with-engine needs from the network, since it has none.
engine-tools: .tools/nats .tools/nats-server .tools/jaeger .tools/docker-compose
	GOWORK=off go mod download
	go list -deps -test ./e2e/compose >/dev/null

.tools/nats-server: go.mod
	go build -o $@ github.com/nats-io/nats-server/v2

# The release that testcontainers links, so that it is compiled only once.
.tools/docker-compose: e2e/go.mod
	go build -o $@ github.com/docker/compose/v5/cmd

# Jaeger 2.12.0. Its go.mod has a replace directive, which `go install` refuses.
.tools/jaeger: TOOL := github.com/jaegertracing/jaeger@v1.75.0
.tools/jaeger:
	go mod download $(TOOL)
	GOWORK=off go build -C "$$(go env GOMODCACHE)/$(TOOL)" -ldflags '-s -w' -o $(CURDIR)/$@ ./cmd/jaeger

clean:
	rm -rf bin dist .tools
