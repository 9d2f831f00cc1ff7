# yaml-language-server: $schema=config.schema.json
# `gateway serve` reads this file, and applies edits while it runs. `gateway check` tests it.
# ${NAME} is an environment variable; ${NAME:-text} gives it a default.
# Paths are relative to this file.

server:
  host: 127.0.0.1              # Set keys before you listen on any other address.
  port: 4000
  # workers: 1                 # Processes. They share replicas' load through Redis.
  # shutdown_grace: 120s       # How long answers under way may take after SIGTERM.

redis:
  url: ${REDIS_URL:-}          # Empty: the cache and rate limits live in the process.

cache:
  mode: deterministic          # Temperature 0, a seed, or embeddings. Or: always, off.
  ttl: 1h

# With no keys, none is asked for and /admin is open to this machine alone.
# keys:
#   - {name: admin, key: "${GATEWAY_ADMIN_KEY}", admin: true}
#   - {name: team-a, key: "${TEAM_A_KEY}", models: [smol], requests_per_minute: 600}
#   - {name: batch, key: "${BATCH_KEY}", priority: low, max_concurrency: 200}

models:
  smol:                        # The name that clients use. All but `backends` is optional.
    backends:                  # The gateway starts while they are down, and uses those that are up.
      - http://127.0.0.1:8000  # vLLM's usual port
      - http://127.0.0.1:8080  # llama.cpp's
    api: auto                  # Or: openai, chat, completions, triton, kserve.
    balance: adaptive          # Recommended. Or: round_robin (the default), least_busy, prefix.

    # The chat template and token counts, for replicas that take only raw prompts. A hub id or a
    # folder; it must belong to the model that the replicas run.
    # tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

    # model: org/name          # Its name on the replicas, if they hold several.
    # max_concurrency: 64      # For each replica. Further requests wait in a queue.
    # timeouts: {connect: 2s, first_token: 120s, idle: 60s, total: 1h}
    # defaults: {temperature: 0.7}
    # fallback: [llama]        # Models to try when these replicas fail.
    # revision: "2"            # Change it with the weights, to leave old cache entries behind.

  # Chat and tool calls from a model behind Triton.
  # llama:
  #   backends:
  #     - {url: "http://gpu-1:8000", weight: 2}
  #     - http://gpu-2:8000
  #   api: triton
  #   model: ensemble
  #   tokenizer: meta-llama/Llama-3.1-8B-Instruct   # Gated: set HF_TOKEN.

  # Embeddings from a plain Triton model.
  # minilm:
  #   backends: [http://gpu-3:8000]
  #   api: kserve
  #   tokenizer: sentence-transformers/all-MiniLM-L6-v2
