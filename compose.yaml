# Lets `docker compose` work from here too, on the same containers and volumes.
name: sublet
include: [deploy/compose/compose.yaml]
