# A bus of three servers, which outlives any one of them:
#   docker compose -f compose.yaml -f cluster.yaml up
# A fleet that ran on one server keeps its data if it is taken down first. Name this file in every later command.
x-peer: &peer
  extends: {file: compose.yaml, service: nats}
  ports: !reset []

services:
  bus:
    command: sublet serve bus --config-dir /etc/sublet-bus --advertise nats,nats2,nats3 --http :8080

  nats2:
    <<: *peer
    command: nats-server -c /etc/sublet-bus/nats2.conf
    volumes: ["nats2:/var/lib/sublet/store"]

  nats3:
    <<: *peer
    command: nats-server -c /etc/sublet-bus/nats3.conf
    volumes: ["nats3:/var/lib/sublet/store"]

  cli:
    environment:
      NATS_URL: tls://nats:4222,tls://nats2:4222,tls://nats3:4222

volumes:
  nats2:
  nats3:
