name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          cache-dependency-path: "**/go.sum"
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow the user namespaces in which a rootless member confines guests
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # Several tests need root, and a skipped one fails the run. The caches stay where setup-go looks for them.
      - name: Test and lint
        run: |
          sudo git config --system --add safe.directory "$PWD"
          sudo env "PATH=$PATH" "GOCACHE=$(go env GOCACHE)" "GOMODCACHE=$(go env GOMODCACHE)" .ci/run
