# The config of docker-compose.yml. Edits apply while the gateway runs.

server:
  host: 0.0.0.0          # Inside the container. Compose publishes the port on loopback alone.
  shutdown_grace: 120s   # Keep stop_grace_period in docker-compose.yml above this.

redis:
  url: ${REDIS_URL:-}

# No client is on the container's loopback, so /admin needs an admin key.
keys:
  - {name: admin, key: "${GATEWAY_ADMIN_KEY}", admin: true}

# A model answers 503 while its profile is not running. Delete the one that you don't use.
models:
  smol:                  # --profile vllm
    backends:
      - http://vllm-1:8000
      - http://vllm-2:8000
    balance: adaptive
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

  smol-triton:           # --profile triton
    backends:
      - http://triton:8000
    api: triton
    model: smol
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    tool_format: prompt  # SmolLM2's template has no place for tools.
