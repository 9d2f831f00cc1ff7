server: {host: 127.0.0.1, port: 4000, workers: 1, max_body: 32MB}
transport: native
redis:
  url: ${REDIS_URL:-}
cache:
  mode: deterministic
  ttl: 1h
keys:
  - {name: team-a, key: "${TEAM_A_KEY}", models: [smol], requests_per_minute: 600, admin: false}
models:
  smol:
    backends:
      - http://gpu-1:8000
      - {url: "http://gpu-2:8000", api: triton, model: ensemble, weight: 2, api_key: "${KEY}", headers: {}}
    api: auto
    engine: auto
    model: smol
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    chat_template: my.jinja
    tool_format: auto
    context_length: 8192
    default_max_tokens: 4096
    system_prompt: Be brief.
    control_tokens: escape
    balance: round_robin
    max_concurrency: 64
    timeouts: {connect: 2s, first_token: 120s, idle: 60s, total: 1h}
    defaults: {temperature: 0.7}
    drop_params: [logit_bias]
    fallback: [other-model]
    revision: "2"
  other-model:
    backends: [http://gpu-3:8000]
