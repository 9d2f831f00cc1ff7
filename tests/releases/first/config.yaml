# A config of the first release, with most of its settings.
server: {host: 127.0.0.1, workers: 1, max_body: 32MB, heartbeat: 15s, shutdown_grace: 2m}
transport: native
redis: {url: "${REDIS_URL}", timeout: 20s}
cache: {mode: deterministic, ttl: 1h, max_entry: 1MB}
limits: {messages: 1000, choices: 16}
log: {level: info, requests: true}
keys:
  - {name: team, key: secret, models: [relayed, raw, triton, embedder], requests_per_minute: 600, tokens_per_minute: 100000}
models:
  relayed:
    backends: ["${VLLM}", {url: "${VLLM_2}", weight: 2, headers: {x-team: a}}]
    balance: prefix
    max_concurrency: 64
    timeouts: {connect: 2s, first_token: 120s, idle: 60s, total: 1h}
    queue: {size: 10, timeout: 5s}
    health: {interval: 2s, timeout: 30s}
    retry: {budget: 0.2, floor: 10}
    fallback: [raw]
  raw:
    backends: ["${VLLM}"]
    api: completions
    engine: vllm
    model: smol
    tokenizer: ${TOKENIZER}
    tool_format: hermes
    context_length: 8192
    default_max_tokens: 512
    system_prompt: Be brief.
    control_tokens: reject
    defaults: {top_p: 0.9}
    drop_params: [logit_bias]
    revision: "2"
    cache: {mode: always, ttl: 1d}
  triton:
    backends: ${TRITON}
    tokenizer: ${TOKENIZER}
    triton: {text: deltas}
  embedder:
    backends: ["${POOLER}"]
    labels: [bad, good]
