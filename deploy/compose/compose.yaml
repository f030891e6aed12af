# A whole fleet on one machine, each service in its own container. docs/fleet.md is the manual.
# The SUBLET_ variables below choose the images, and the ports that are published on loopback, where 0 picks a free one.
# The volume fleet holds the fleet's keys, and nats its data. Guests run in the base image, and share their container's
# network.
name: sublet

x-health: &health
  interval: 3s
  timeout: 5s
  start_period: 2m

x-sublet: &sublet
  image: ${SUBLET_IMAGE:-sublet:local}
  # The bus service builds it.
  pull_policy: never
  restart: unless-stopped
  healthcheck:
    <<: *health
    test: [CMD, sublet, probe, "http://127.0.0.1:8080/readyz"]

x-trusted: &trusted
  <<: *sublet
  volumes: ["fleet:/var/lib/sublet"]
  depends_on:
    nats: {condition: service_healthy}

x-member: &member
  <<: *sublet
  # A container can make no networks for guests, and its own loopback has nothing of the owner's.
  command:
    - sh
    - -c
    - exec sublet join - --cpus "$$CPUS" --owner admin --share-port all --stop-guests --http :8080 <"$$SUBLET_HOME/token"
  # Something has to reap what guests leave behind.
  init: true
  # Without it even root cannot take a guest out of idle priority while it saves.
  cap_add: [SYS_NICE]
  # Longer than a guest's default grace of 30 s.
  stop_grace_period: 45s

services:
  # Makes the fleet's keys and the NATS server's configuration, then signs enrolments.
  bus:
    <<: *sublet
    build:
      context: ../..
      dockerfile: deploy/compose/Dockerfile
      args:
        GO_IMAGE: ${SUBLET_GO_IMAGE:-golang:1.26-trixie}
        BASE_IMAGE: ${SUBLET_BASE_IMAGE:-debian:trixie-slim}
    command: sublet serve bus --config-dir /etc/sublet-bus --advertise nats --http :8080
    volumes:
      - fleet:/var/lib/sublet
      - nats-config:/etc/sublet-bus
      # So that it can carry a single server's data over to a cluster.
      - nats:/var/lib/sublet/store
    healthcheck:
      <<: *health
      # Being ready takes a NATS server, which waits for this check.
      test: [CMD, sublet, probe, "http://127.0.0.1:8080/healthz"]

  nats:
    image: ${SUBLET_NATS_IMAGE:-nats:2.15.3-alpine}
    command: nats-server -c /etc/sublet-bus/nats.conf
    restart: unless-stopped
    ports: ["127.0.0.1:${SUBLET_NATS_PORT:-4222}:4222"]
    volumes:
      - nats-config:/etc/sublet-bus:ro
      - nats:/var/lib/sublet/store
    depends_on:
      bus: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  leader-a:
    <<: *trusted
    command: sublet serve leader --name a --http :8080

  leader-b:
    <<: *trusted
    command: sublet serve leader --name b --http :8080

  store:
    <<: *trusted
    command: sublet serve store --http :8080

  metrics:
    <<: *trusted
    command: sublet serve metrics --dashboard-url http://127.0.0.1:${SUBLET_DASHBOARD_PORT:-7420} --http :8080
    ports: ["127.0.0.1:${SUBLET_DASHBOARD_PORT:-7420}:8080"]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

  priority:
    <<: *trusted
    command: sublet serve priority --http :8080

  warmpool:
    <<: *trusted
    command: sublet serve warmpool --http :8080

  jaeger:
    image: ${SUBLET_JAEGER_IMAGE:-jaegertracing/jaeger:2.12.0}
    restart: unless-stopped
    ports: ["127.0.0.1:${SUBLET_JAEGER_PORT:-16686}:16686"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]

  # docker compose --profile prometheus up
  prometheus:
    image: ${SUBLET_PROMETHEUS_IMAGE:-prom/prometheus:v3.13.5}
    profiles: [prometheus]
    command:
      - --config.file=/etc/sublet-prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=2GB
    restart: unless-stopped
    ports: ["127.0.0.1:${SUBLET_PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./prometheus:/etc/sublet-prometheus:ro", "prometheus:/prometheus", "metrics-token:/etc/sublet-metrics:ro"]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  # Leaves a token in each member's volume, and applies the sample. Each happens once, so a deleted sample stays deleted.
  setup:
    <<: *sublet
    restart: "no"
    healthcheck: {disable: true}
    command:
      - sh
      - -euc
      - |
        umask 077
        for member in /members/*; do
          [ -s "$$member/token" ] || sublet invite member "$${member##*/}" >"$$member/token"
        done
        # Prometheus runs as nobody, and gets no other key.
        install -m 644 "$$SUBLET_HOME/auth/metrics.token" /metrics-token/token
        if [ ! -e "$$SUBLET_HOME/sample-applied" ]; then
          sublet apply -f /usr/share/sublet/examples/counter.yaml
          touch "$$SUBLET_HOME/sample-applied"
        fi
    volumes: ["fleet:/var/lib/sublet", "m1:/members/m1", "m2:/members/m2", "metrics-token:/metrics-token"]
    depends_on:
      leader-a: {condition: service_healthy}
      leader-b: {condition: service_healthy}
      metrics: {condition: service_healthy}

  # A member counts all that it cannot see on its cores as its owner's work, so members must not share a core.
  m1:
    <<: *member
    cpuset: "0"
    environment: {CPUS: "0"}
    volumes: ["m1:/var/lib/sublet"]
    depends_on:
      setup: {condition: service_completed_successfully}

  m2:
    <<: *member
    cpuset: "1"
    environment: {CPUS: "1"}
    volumes: ["m2:/var/lib/sublet"]
    depends_on:
      # The sample starts on the first member to appear, and the tour has it start on m1.
      m1: {condition: service_healthy}

  # docker compose run --rm cli nats sub 'sublet.event.>'
  cli:
    image: ${SUBLET_CLI_IMAGE:-natsio/nats-box:0.20.0}
    profiles: [cli]
    volumes: ["fleet:/var/lib/sublet:ro"]
    environment:
      NATS_URL: tls://nats:4222
      NATS_CREDS: /var/lib/sublet/auth/admin.creds
      NATS_CA: /var/lib/sublet/ca.pem

volumes:
  fleet:
  nats-config:
  nats:
  prometheus:
  metrics-token:
  m1:
  m2:
