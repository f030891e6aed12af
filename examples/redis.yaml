# Redis saves on SIGTERM and loads its dump when it starts, so it moves with every key.
kind: program
name: cache
command: [redis-server, --port, "${SUBLET_PORT}", --dir, ., --save, "60 1"]
migrate: state
replicas: 1
ship: .
needs: {cpu: 0.5, memory: 256MiB, ports: 1}
prefer: [member=m1]
ready: {port: 0}
stop: {signal: TERM, grace: 30s}
