# The gateway and Redis, with profiles that add model servers. See docs/deploying.md.
#
#   echo "GATEWAY_ADMIN_KEY=$(openssl rand -hex 24)" >> .env
#   docker compose --profile vllm up --detach      # two vLLM replicas, on GPUs 0 and 1
#   docker compose --profile triton up --detach    # Triton with its vLLM backend, on GPU 0

name: inference-gateway

x-model-server: &model-server
  restart: unless-stopped
  shm_size: 2gb
  environment:
    HF_HOME: /weights
    HF_TOKEN:
  volumes:
    - weights:/weights

x-vllm: &vllm
  <<: *model-server
  profiles: [vllm]
  image: vllm/vllm-openai:v0.33.0
  # The share of memory leaves room for Triton on the same GPU.
  command:
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - --served-model-name=smol
    - --gpu-memory-utilization=0.4

services:
  gateway:
    build: .
    restart: unless-stopped
    init: true
    ports:
      - 127.0.0.1:4000:4000
    environment:
      REDIS_URL: redis://redis:6379
      GATEWAY_ADMIN_KEY:
      HF_TOKEN:
    volumes:
      # The folder, not the file: editors save by renaming, which a mounted file never shows.
      - ./deploy/config:/etc/gateway:ro
      - hub-cache:/var/cache/huggingface
    # Above server.shutdown_grace, so that answers under way can finish.
    stop_grace_period: 130s
    depends_on: [redis]

  redis:
    image: redis:8-alpine
    restart: unless-stopped
    # It holds only cache entries and counters: nothing is saved, and the oldest make room.
    command: [redis-server, --save, "", --maxmemory, 512mb, --maxmemory-policy, allkeys-lru]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 10s

  vllm-1:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  vllm-2:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  triton:
    <<: *model-server
    profiles: [triton]
    image: nvcr.io/nvidia/tritonserver:25.08-vllm-python-py3
    command: [tritonserver, --model-repository=/models]
    volumes:
      - weights:/weights
      - ./deploy/triton:/models:ro
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

volumes:
  # Two volumes, since the model servers write as root and the gateway does not.
  hub-cache:
  weights:
