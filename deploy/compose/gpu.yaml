# Gives each member's container an NVIDIA GPU; the engine needs the NVIDIA Container Toolkit.
#   docker compose -f compose.yaml -f gpu.yaml up
services:
  m1:
    # The driver names processes as the host does.
    pid: host
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SUBLET_M1_GPU:-0}"], capabilities: [gpu, compute, utility]}

  m2:
    pid: host
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SUBLET_M2_GPU:-1}"], capabilities: [gpu, compute, utility]}
