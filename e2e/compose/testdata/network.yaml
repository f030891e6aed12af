# testcontainers adds labels to a network that it makes. `docker compose run` would take those for a change, and replace the network.
networks:
  default:
    name: ${SUBLET_TEST_NETWORK}
    external: true
