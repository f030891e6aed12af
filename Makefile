# The product is built without cgo, so that one binary runs anywhere.
export CGO_ENABLED := 0
export PATH := $(CURDIR)/.tools:$(PATH)

GO_TEST ?= go test
MODULES := . e2e bench

.PHONY: build demo test race bench lint generate tools clean

build:
	go build -o bin/sublet ./cmd/sublet

demo: build
	bin/sublet demo

# The end-to-end tests run by themselves, since they read real load and would take other tests for an owner.
test:
	$(GO_TEST) ./...
	$(GO_TEST) -count=1 -parallel 6 ./e2e/...

# Needs a C compiler.
race:
	CGO_ENABLED=1 $(GO_TEST) -race ./...
	CGO_ENABLED=1 SUBLET_TEST_RACE=1 $(GO_TEST) -count=1 -parallel 3 ./e2e/...

bench:
	go test -run '^$$' -bench . -benchtime 1x -timeout 30m ./bench

lint: tools
	for module in $(MODULES); do (cd $$module && golangci-lint run ./... && go vet ./...) || exit 1; done
	GOOS=darwin go vet ./cmd/... ./client/...
	buf lint
	buf format --diff --exit-code
	fresh=$$(mktemp -d) && buf generate --output "$$fresh" && diff -r -x '*.proto' "$$fresh/proto" proto; \
		status=$$?; rm -rf "$$fresh"; exit $$status

generate: .tools/buf .tools/protoc-gen-go
	buf format --write
	buf generate

tools: .tools/buf .tools/protoc-gen-go .tools/golangci-lint .tools/nats

.tools/buf: TOOL := github.com/bufbuild/buf/cmd/buf@v1.75.0
.tools/protoc-gen-go: TOOL := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
.tools/golangci-lint: TOOL := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
.tools/nats: TOOL := github.com/nats-io/natscli/nats@v0.5.0
.tools/%:
	GOBIN=$(CURDIR)/.tools go install $(TOOL)

clean:
	rm -rf bin .tools
