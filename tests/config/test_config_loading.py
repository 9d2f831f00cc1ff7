"""Files as people write and save them."""

import codecs
import json
from pathlib import Path

import pytest

from gateway.config.loading import ConfigError, load_config, parse_config

MODEL = "models:\n  m:\n    backends: [gpu]\n"
PROMPTED = MODEL + "    system_prompt: |\n      Réponds.\n      猫\n"


def test_the_documented_settings_load(load, tmp_path):
    (tmp_path / "my.jinja").write_text("{{ messages }}")
    text = Path(__file__).with_name("every_kind.yaml").read_text()
    config = load(text, TEAM_A_KEY="first-secret", KEY="second-secret")
    smol = config.models["smol"]
    plain, triton = smol.backends
    assert (config.server.max_body, config.cache.ttl) == (32 * 2**20, 3600)
    assert config.redis.url.get_secret_value() == ""
    assert config.keys[0].key.get_secret_value() == "first-secret"
    assert (plain.url, plain.api, plain.weight) == ("http://gpu-1:8000", None, 1)
    assert (triton.api, triton.model, triton.weight) == ("triton", "ensemble", 2)
    assert triton.api_key.get_secret_value() == "second-secret"
    assert smol.tokenizer == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert smol.chat_template == tmp_path / "my.jinja"
    assert (smol.defaults, smol.revision) == ({"temperature": 0.7}, "2")
    assert "-secret" not in f"{config!r} {config.model_dump_json()}"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends(load, report, encoding, mark, line_end):
    def saved(text):
        return (mark + text.replace("\n", line_end)).encode(encoding)

    assert load(saved(PROMPTED)).models["m"].system_prompt == "Réponds.\n猫\n"
    assert report(saved(PROMPTED + "    api: x\n"))[0].startswith("7: models.m.api:")


@pytest.mark.parametrize("content", [PROMPTED[:-2].encode("cp1252"), codecs.BOM_UTF16_LE + b"m"])
def test_other_encodings_are_refused(report, content):
    (line,) = report(content)
    assert line.endswith("save the file as UTF-8")


def test_json_is_read_with_its_escapes(load):
    text = json.dumps({"models": {"m🙂": {"backends": ["gpu"], "system_prompt": "Smile 🙂"}}})
    assert load(text).models["m🙂"].system_prompt == "Smile 🙂"


@pytest.mark.parametrize(
    ("section", "name", "written", "value"),
    [
        *(("cache", "mode", off, "off") for off in ("off", "Off", '"off"', "false")),
        *(("cache", "ttl", ttl, 30) for ttl in ("30", "30s", '"30"', "30 S", "0.5m", "30000ms")),
        ("cache", "ttl", "2d", 172800),
        ("cache", "ttl", "", 3600),
        *(("cache", "max_entry", size, 1536) for size in ("1536", "1.5kB", "1.5 KiB", "1.5k")),
        *(("cache", "share_between_keys", on, True) for on in ("true", "True", "yes", '"true"')),
        *(("cache", "share_between_keys", off, False) for off in ("no", "off", '"false"')),
        *(("server", "port", port, 8080) for port in ("8080", '"8080"', "08080")),
        ("server", "host", '"[::1]"', "::1"),
        ("server", "cors_origins", "[https://Chat.example:443/]", ["https://chat.example"]),
        ("server", "cors_origins", '["*", "http://app:8080"]', ["*", "http://app:8080"]),
        ("log", "level", "WARN", "warning"),
        ("tracing", "endpoint", "otel:4318/v1/traces", "http://otel:4318"),
    ],
)
def test_values(load, section, name, written, value):
    config = load(f"{MODEL}{section}:\n  {name}: {written}\n")
    assert getattr(getattr(config, section), name) == value


@pytest.mark.parametrize("text", ["1.10", "007", "1e3", "true", "no", "2024-01-01", "0x1F", "1:30"])
def test_text_that_looks_like_something_else_stays_as_written(load, text):
    keys = f"keys:\n- name: a\n  key: {text}\n  models:\n  - {text}\n"
    config = load(f"{keys}models:\n  {text}:\n    backends: gpu\n    revision: {text}\n")
    assert config.models[text].revision == config.keys[0].key.get_secret_value() == text
    assert config.keys[0].models == [text]


@pytest.mark.parametrize(
    ("written", "url"),
    [
        *((f"gpu:8000{end}", "http://gpu:8000") for end in ("", "/", "/v1", "/v1/", "/v2")),
        ("HTTP://gpu:8000/v1/chat/completions", "http://gpu:8000"),
        ("https://example.com/team/a/v1", "https://example.com/team/a"),
        ("http://[::1]:8000", "http://[::1]:8000"),
        ("10.0.0.7:8000", "http://10.0.0.7:8000"),
        ("stack_vllm_1", "http://stack_vllm_1"),
        ("http:8000", "http://http:8000"),
        ("v1", "http://v1"),
        ("https://example.com/v1beta/openai/chat/completions", "https://example.com/v1beta/openai"),
        ("https://example.com/v1/?api-version=1", "https://example.com?api-version=1"),
    ],
)
def test_replica_urls(load, written, url):
    assert load(f"models:\n  m:\n    backends: {written}\n").models["m"].backends[0].url == url


def test_defaults_get_the_types_that_a_request_has(load):
    own = "{thinking: false, depth: 2, word: 'no', digits: '7'}"
    text = f"    defaults: {{top_p: '0.5', seed: '7', stop: ['1'], chat_template_kwargs: {own}}}"
    assert json.dumps(load(MODEL + text).models["m"].defaults) == json.dumps(
        {
            "top_p": 0.5,
            "seed": 7,
            "stop": ["1"],
            "chat_template_kwargs": {"thinking": False, "depth": 2, "word": "no", "digits": "7"},
        }
    )


def test_anchors_and_merge_keys(load):
    config = load(
        "x-a: &a {balance: prefix, revision: a}\n"
        "x-b: &b {balance: least_busy, max_concurrency: 2}\n"
        "models:\n  m: {revision: own, <<: [*a, *b], backends: gpu}\n"
    )
    model = config.models["m"]
    assert (model.balance, model.max_concurrency, model.revision) == ("prefix", 2, "own")


def test_empty_sections_and_stray_white_space_change_nothing(load):
    assert load(f"---\nserver:\n \t\nkeys:\nredis:  \n# a\u00a0note\n{MODEL}...\n") == load(MODEL)


def test_paths_start_at_the_file_or_at_home(load, tmp_path):
    (tmp_path / "org/name").mkdir(parents=True)
    for written, tokenizer in [
        ("org/name", str(tmp_path / "org/name")),
        ("./not-yet", str(tmp_path / "not-yet")),
        ("~/smol", "/home/someone/smol"),
        ("org/other", "org/other"),
    ]:
        config = load(f"{MODEL}    tokenizer: {written}", HOME="/home/someone")
        assert config.models["m"].tokenizer == tokenizer


def test_data_without_a_file():
    assert parse_config({}).models == {}
    assert parse_config({"server": {"port": "80"}}).server.port == 80
    with pytest.raises(ConfigError, match=r"^server\.prot: unknown setting"):
        parse_config({"server": {"prot": 80}})


def test_extra_checks_are_reported_with_their_lines(file):
    file.write_text(MODEL + "    revision: a\ntypo: 1\n")
    with pytest.raises(ConfigError) as raised:
        load_config(file, lambda config: [(("models", "m", "revision"), "too old")])
    first, second = raised.value.faults
    assert (first.line, first.message, second.line) == (4, "too old", 5)
