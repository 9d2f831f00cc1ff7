"""The SDK examples of `docs/clients.md` run as they are written."""

import re
from pathlib import Path

import pytest

from tests.end_to_end.apis.models import RAW

MODELS = {"smol": RAW["triton-vllm"]}
PAGE = (Path(__file__).parents[3] / "docs" / "clients.md").read_text()


@pytest.mark.parametrize("heading", ["OpenAI SDK", "Anthropic SDK"])
def test_the_example_prints_the_answer(gateway, capsys, heading):
    example = re.search(f"### {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    names = {}
    exec(example.replace("http://127.0.0.1:4000", gateway.url), names)
    names["client"].close()
    assert capsys.readouterr().out == "Hello world\n"
