import re

import pytest
from ruamel.yaml import YAML

from gateway.config.loading import parse_config
from scripts.models_table import MODELS_PAGE, formats_table, reasoning_table, with_table
from tests.chat.syntax.answers import plan_for, read, syntax_of, tool

MANUAL = MODELS_PAGE.with_name("tools-and-reasoning.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "table"), [("formats", formats_table), ("reasoning", reasoning_table)]
)
def test_the_tables_of_formats_are_current(name, table):
    page = MODELS_PAGE.read_text("utf-8")
    assert page == with_table(page, name, table()), "run scripts/models_table.py"


def test_the_described_format_reads_its_example():
    config, example = re.findall(r"```(?:yaml|text)\n(.*?)```", MANUAL, re.DOTALL)
    described = parse_config(YAML(typ="safe").load(config)).models["mine"].tool_format
    answer = read(plan_for(syntax_of(described), [tool("get_weather", city="string")]), example)
    assert (answer.values, answer.content) == ([("get_weather", {"city": "Lima"})], "")
