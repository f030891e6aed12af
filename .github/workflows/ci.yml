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
    timeout-minutes: 90
    # The checks install Debian's packages and need root, so they run in Debian and use only the runner's kernel.
    # They make cgroups and namespaces, and mount overlays under /tmp, which therefore cannot itself be on one.
    container:
      image: golang:1.26-bookworm
      options: --privileged --cgroupns=host --init --shm-size=4g
      volumes:
        - /tmp
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Prepare the container
        run: |
          git config --system --add safe.directory "$PWD"
          echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
          apt-get update -qq
          apt-get install -y -qq bzip2
      - uses: mamba-org/setup-micromamba@v2
      - name: Test and lint
        run: .ci/run
