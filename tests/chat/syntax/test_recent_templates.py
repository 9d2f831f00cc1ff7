"""Any folder of published templates, such as `trl/chat_templates` in the `trl` package."""

import os
from collections import Counter
from pathlib import Path

import pytest

from gateway.chat.template import ChatTemplate
from tests.chat.syntax.round_trip import judge


def test_nearly_every_turn_is_read_back_and_none_is_wrong():
    folder = os.environ.get("GATEWAY_CORPUS_TEMPLATES")
    if not folder:
        pytest.skip("GATEWAY_CORPUS_TEMPLATES names no folder of templates")
    paths = sorted(Path(folder).glob("*.jinja"))
    total, faults = Counter(), {}
    for path in paths:
        template = ChatTemplate(path.read_text("utf-8"), {"bos_token": "<s>", "eos_token": "</s>"})
        verdicts, wrong = judge(template)
        total += verdicts
        if wrong or verdicts["refused"]:
            faults[path.stem] = wrong or "refused"

    print(f"{len(paths)} templates: {dict(total)}")
    assert total["wrong"] == 0, faults
    assert total["right"] >= 0.97 * total.total() > 0, faults
