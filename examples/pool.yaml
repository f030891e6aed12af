# CI runners for a private repository, on the fleet's idle GPUs. docs/ci-runners.md is the manual.
#
#   sublet secret set GITHUB_TOKEN
#   sublet apply -f examples/pool.yaml
#   sublet pools
#
# A job asks for one with `runs-on: [self-hosted, gpu]`.
kind: pool
name: gpu-ci
repository: OWNER/REPOSITORY
credential: GITHUB_TOKEN
labels: [self-hosted, linux, gpu]
needs: {cpu: 2, memory: 8GiB, gpus: 1}
warm: 1
hours: {"09:00-18:00": 2}
max: 6
