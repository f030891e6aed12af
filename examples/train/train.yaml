# The same as `sublet run --migrate state --snapshot-every 10s -- python3 train.py` in this directory.
kind: task
name: train
ship: .
command: [python3, train.py]
migrate: state
snapshot_every: 10s
output: [model.json]
