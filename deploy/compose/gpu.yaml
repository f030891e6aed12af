# Gives each member's container an NVIDIA GPU; the engine needs the NVIDIA Container Toolkit.
#   docker compose -f compose.yaml -f gpu.yaml up
services:
  m1:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SUBLET_M1_GPU:-0}"], capabilities: [gpu]}

  m2:
    deploy:
      resources:
        reservations:
          devices:
            # The same one by default, since most machines have only one.
            - {driver: nvidia, device_ids: ["${SUBLET_M2_GPU:-0}"], capabilities: [gpu]}
