"""Mistakes are explained: where, what was expected, and never with a secret."""

from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.config.loading import ConfigError, load_config

MODEL = "models:\n  m:\n    backends: [gpu]\n"


def test_all_faults_come_at_once_in_the_order_of_their_lines(report):
    assert report(
        "server:\n"
        "  port: 70000\n"
        "  workers: 2\n"
        "  workers: 3\n"
        "models:\n"
        "  smol:\n"
        "    backend: gpu\n"
        "    fallback: [lagre]\n"
        "  large:\n"
        "    model: ${MODEL_NAM}\n",
        MODEL_NAME="x",
    ) == [
        "2: server.port: expected at most 65535",
        "4: server.workers: duplicate key; it is first given on line 3",
        "7: models.smol.backend: unknown setting; did you mean `backends`?",
        "8: models.smol.fallback[0]: no model is called 'lagre'; did you mean `large`?",
        "9: models.large.backends: this setting is required",
        "10: models.large.model: the environment variable MODEL_NAM is not set; "
        "did you mean `MODEL_NAME`?",
    ]


@pytest.mark.parametrize(
    ("setting", "key", "message"),
    [
        ("max-concurrency: 2", "max-concurrency", "did you mean `max_concurrency`?"),
        ("weight: 2", "weight", "it belongs in models.NAME.backends[]"),
        ("timeouts: {idle:5s}", "timeouts.idle…", "with a space after the colon"),
        ("timeouts: 30s", "timeouts", "expected a mapping"),
        ("timeouts: {idle: soon}", "timeouts.idle", "expected a duration such as"),
        ("timeouts: {idle: 0}", "timeouts.idle", "expected more than 0"),
        ("cache: {ttl: 1e300}", "cache.ttl", "expected at most 36500d"),
        ("max_concurrency: true", "max_concurrency", "expected a whole number"),
        ("max_concurrency: 1.5", "max_concurrency", "expected a whole number"),
        ("api: trition", "api", "did you mean `triton`?"),
        ("tool_format: hermez", "tool_format", "did you mean `hermes`?"),
        ("tool_format: {cal: x}", "tool_format.cal", "did you mean `call`?"),
        ("fallback: [m]", "fallback[0]", "cannot fall back to itself"),
        ("fallback: other", "fallback", "expected a list"),
        ("chat_template: absent.jinja", "chat_template", "it does not exist"),
        ("chat_template: .", "chat_template", "it is not a file"),
        ("tokenizer: " + "a" * 300, "tokenizer", "cannot look for a folder"),
        ("drop_params: [messages]", "drop_params[0]", "cannot be dropped"),
        ("drop_params: [logit-bias]", "drop_params[0]", "did you mean `logit_bias`?"),
        ("defaults: {temprature: 1}", "defaults.temprature", "did you mean `temperature`?"),
        ("defaults: {temperature: hot}", "defaults.temperature", "expected a number"),
        ("defaults: {temperature: 0,7}", "defaults.7", "a point in a decimal number"),
        ("defaults: {top_p:0.7}", "defaults.top_p:0.7", "a space after a colon"),
        ("defaults: {stream: true}", "defaults.stream", "only the client"),
        ("defaults: {own: {think: no}}", "defaults.own.think", "write true or false"),
        ("revision: !env X", "revision", "tags are not supported"),
        (r'system_prompt: "\ud83d"', "system_prompt", "half of a character"),
    ],
)
def test_a_mistake_in_a_model(report, setting, key, message):
    (line,) = report(f"{MODEL}    {setting}\n")
    assert line.startswith(f"4: models.m.{key}: ") and message in line


@pytest.mark.parametrize(
    ("replica", "message"),
    [
        *((url, "expected one http or https URL") for url in ("grpc://gpu", "a b", "a,b")),
        *((url, "expected one http or https URL") for url in ("http:/gpu", "http//gpu", "'8000'")),
        ("http://a,http://b", "expected one http or https URL"),
        ("10.0.0:8000", "expected one http or https URL"),
        ("gpu:80000", "a port from 1 to 65535"),
        ("gpu:8000/v2/models/ensemble/generate", "the model's name goes in `model`"),
        ("http://GPU/v1", "the same replica as backends[0]"),
        ("{weight: 2}", "this setting is required"),
        ("{url: b, weight: -1}", "expected at least 0"),
        ("{url: b, headers: {Content-Length: 1}}", "the gateway sets this header itself"),
        ("{url: b, headers: {A: x, a: y}}", "duplicate header"),
        ("{url: b, api_key: k, headers: {Authorization: x}}", "keep one of them"),
        (r'{url: b, api_key: "a\nb"}', "one line of printable ASCII"),
    ],
)
def test_a_mistake_in_a_replica(report, replica, message):
    (line,) = report(f"models:\n  m:\n    backends:\n    - gpu\n    - {replica}\n")
    assert line.startswith("5: models.m.backends[1]") and message in line


@pytest.mark.parametrize(
    ("setting", "key", "message"),
    [
        ("server: {host: '0.0.0.0:80'}", "server.host", "no scheme or port"),
        ("server: {cors_origins: [a.example]}", "server.cors_origins[0]", "a scheme and a host"),
        ("server: {max_body: 1TB}", "server.max_body", "expected a size"),
        ("tls: {ca_file: config.yaml}", "tls.ca_file", "PEM format"),
        ("redis: {url: 'rediss://r', ca_file: absent}", "redis.ca_file", "it does not exist"),
        ("keys: [{name: a}]", "keys[0].key", "missing or empty"),
        ("keys: [{name: a, key: b, key_file: config.yaml}]", "keys[0]", "not both"),
        ("keys: [{name: a, key: b}, {name: a, key: c}]", "keys[1].name", "the same name"),
        ("keys: [{name: a, key: b}, {name: c, key: b}]", "keys[1].key", "the same secret"),
        ("keys: [{name: a, key: []}]", "keys[0].key", "missing or empty"),
        ("keys: [{name: a, key: [b, '']}]", "keys[0].key[1]", "missing or empty"),
        ("keys: [{name: a, key_sha256: 9f86}]", "keys[0].key_sha256", "64 hex digits"),
        ("keys: [{name: a, key: b, expires: 2027-06-31}]", "keys[0].expires", "a date such as"),
        (
            f"keys: [{{name: a, key: b}}, {{name: c, key_sha256: [{sha256(b'b').hexdigest()}]}}]",
            "keys[1].key_sha256[0]",
            "the same secret",
        ),
        ("tls: {cert_file: config.yaml}", "tls.cert_file", "its own private key"),
        ("tls: {key_file: config.yaml}", "tls.key_file", "expected `cert_file` too"),
        ("keys: [{name: a, key: b, models: [z]}]", "keys[0].models[0]", "no model is called"),
        ("keys: [{name: a, key: b, models: }]", "keys[0].models", "leave it out for all"),
    ],
)
def test_a_mistake_outside_the_models(report, setting, key, message):
    (line,) = report(f"{MODEL}{setting}\n")
    assert line.startswith(f"4: {key}: ") and message in line


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "the file is empty"),
        ("# only a comment\n", "the file is empty"),
        ("models:\n", "1: models: expected at least one model"),
        ("- a\n", "expected a mapping"),
        ("models:\n\tm: {}\n", "2: a tab"),
        ("models:\n  m:\n    backends: [gpu\n", "in what starts on line 3"),
        ("models:\n  m:\n    backends: [${URL}]\n", "put a variable in quotes"),
        (MODEL + "   api: chat\n", "check the indentation"),
        (MODEL + "    system_prompt: Note: be brief\n", "quote a value that holds `: `"),
        (MODEL + "server:\n  cors_origins: [*]\n", "5: invalid YAML"),
        (MODEL + "---\n" + MODEL, "4: a second YAML document"),
        ("```yaml\n" + MODEL + "```\n", "1: a Markdown code fence"),
        (MODEL + "server:\n\u00a0\u00a0port: 80\n", "5: U+00A0 is not a space"),
        ("server:\n  host:\u00a0gpu\n  port: 80\n" + MODEL, "2: U+00A0 is not a space"),
        (MODEL + "\x07", "4: a control character"),
        ("models: &a {m: *a}\n", "an alias refers to itself"),
        pytest.param("models: " + "[" * 600, "nested more than 64 deep", id="deep"),
        pytest.param("#" * (4 * 2**20 + 1), "over 4 MB", id="large"),
    ],
)
def test_a_file_that_is_not_a_config(report, text, expected):
    assert expected in "\n".join(report(text))


def test_aliases_cannot_fill_the_memory(report):
    levels = "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
    (line,) = report(f"x-0: &a0 x\n{levels}{MODEL}    defaults: {{own: *a9}}\n")
    assert "with its aliases expanded" in line


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), ("", "Is a directory")])
def test_a_file_that_cannot_be_read(tmp_path, name, reason):
    with pytest.raises(ConfigError, match=f"cannot read the file: {reason}"):
        load_config(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "keys: [Hunter2]",
        "keys: {Hunter2: admin}",
        "keys: [{name: a, Hunter2}]",
        "keys: [{name: a, key:Hunter2}]",
        "keys: [{name: a, key_file: Hunter2}]",
        "keys: [{name: a, key_file: [Hunter2]}]",
        "keys: [{name: a, key_sha256: Hunter2}]",
        "keys: [{name: a, key: {Hunter2: b}}]",
        "keys: [{name: a, key: Hunter2é}]",
        "keys: [{name: a, key: *Hunter2}]",
        "keys: [{name: a, key: !Hunter2 }]",
        'keys: [{name: a, key: "Hunter2}]',
        "redis: redis://:Hunter2@redis",
        "redis: {url: 'redis://:Hunter2/x@redis'}",
        "tracing: {endpoint: 'http://user:Hunter2/x@otel'}",
        "  n: {backends: ['http://user:Hunter2@gpu']}",
        "  n: {backends: ['http://user:Hunter2/x@gpu']}",
        "  n: {backends: ['http://gpu:0?key=Hunter2']}",
        "  n: {backends: [{url: gpu, headers: {X-Key:Hunter2}}]}",
    ],
)
def test_a_misplaced_secret_is_not_quoted(report, text):
    assert "hunter2" not in "\n".join(report(MODEL + text)).lower()


EXAMPLE = Path(__file__).with_name("every_kind.yaml").read_text()
SLIPS = ["", *"\n\t :-,[]{}\"'#&*!|>?%$~\\\0é", "null", "[]", "{}", "<<: ", ".inf", "9" * 400, "- "]
EDITS = st.tuples(st.integers(0, len(EXAMPLE)), st.integers(0, 12), st.sampled_from(SLIPS))


@settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_any_slip_gives_a_config_or_a_report(load, file, edits):
    file.with_name("my.jinja").touch()
    text = EXAMPLE
    for start, length, slip in edits:
        text = text[:start] + slip + text[start + length :]
    try:
        assert load(text, TEAM_A_KEY="Hunter2", KEY="Hunter2").models
    except ConfigError as error:
        assert str(error).startswith(str(file)) and "Hunter2" not in str(error)
