"""The JSON Schema and the manual agree with the loader."""

import json
import re
import runpy
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from gateway.config.loading import section_of, sections
from gateway.config.schema import Config

ROOT = Path(__file__).parents[2]
MODEL = "models:\n  m:\n    backends: [gpu]\n"
SCHEMA = json.loads((ROOT / "config.schema.json").read_text(encoding="utf-8"))
MANUAL = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")


def fits(text):
    return Draft7Validator(SCHEMA).is_valid(YAML(typ="safe", pure=True).load(text))


def test_the_generated_files_are_current():
    files = runpy.run_path(ROOT / "scripts/describe_config.py")["generated_files"]()
    stale = [path for path, text in files.items() if (ROOT / path).read_text("utf-8") != text]
    assert len(files) == 2 and not stale, "Run .venv/bin/python scripts/describe_config.py"


def test_every_setting_is_described():
    assert not [
        f"{place}.{name}"
        for place, section in sections(Config)
        for name, field in section.model_fields.items()
        if not field.description and not section_of(field.annotation)
    ]


@pytest.mark.parametrize(
    "path", ["config.yaml", "deploy/config/config.yaml", "tests/config/every_kind.yaml"]
)
def test_the_examples_fit_the_schema(path):
    Draft7Validator.check_schema(SCHEMA)
    assert fits((ROOT / path).read_text())


def test_the_schemas_defaults_are_the_loaders(load):
    def defaults(section):
        settings = SCHEMA["$defs"][section.__name__]["properties"]
        return {name: field["default"] for name, field in settings.items() if "default" in field}

    plain = load(MODEL)
    written = {
        name: defaults(section)
        for name, field in Config.model_fields.items()
        if (section := section_of(field.annotation))
    }
    assert written["server"]["max_body"] == "32MB"
    assert load(json.dumps(written | {"models": {"m": {"backends": "gpu"}}})) == plain


@pytest.mark.parametrize(
    "setting",
    [
        "server:",
        "x-anything: [1]",
        "server: {port: '80', workers: '${N}', max_body: 1.5 MiB, heartbeat: 0.5}",
        "cache: {mode: off, ttl: '${N}h'}",
        "keys: [{name: 1, key: 1234, admin: '${YES}', models: []}]",
        "discover: http://gpu",
        "aliases: {a: {m: '${N}'}}",
        "    revision: 2",
        "    tool_format: hermes",
        "    tool_format: {around_each: '<c>{call}</c>'}",
        "  n: {backends: gpu}",
        "  n: {backends: [{url: gpu, headers: {X-Team: 7}}]}",
    ],
)
def test_both_accept(load, setting):
    assert fits(MODEL + setting) and load(MODEL + setting, N="2", YES="true").models


@pytest.mark.parametrize(
    "setting",
    [
        "sever: {}",
        "server: {port: 70000}",
        "server: {port: eighty}",
        "cache: {mode: sometimes}",
        "cache: {ttl: 1 week}",
        "cache: {ttl: 0}",
        "keys: [{key: a}]",
        "keys: [{name: a, key: b, models: }]",
        "    tool_format: hermez",
        "  n: {backends: [{url: gpu, wieght: 2}]}",
        "  n: {}",
    ],
)
def test_both_refuse(report, setting):
    assert not fits(MODEL + setting) and report(MODEL + setting)


def test_a_file_needs_models_or_servers_to_discover(load, report):
    assert fits("discover: [gpu]") and load("discover: [gpu]").discover
    assert not fits("server: {}") and report("server: {}")


def test_the_manuals_examples_do_what_it_says(load, report):
    smallest, anchors, mistaken = re.findall(r"(?s)```yaml\n(.*?)```", MANUAL)
    (output,) = re.findall(r"(?s)```text\n(.*?)```", MANUAL)
    assert list(load(smallest).models) == ["smol"]
    assert load(anchors).models["large"].timeouts.first_token == 600
    assert [f"config.yaml:{line}" for line in report(mistaken)] == output.splitlines()
