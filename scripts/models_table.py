"""Writes the generated tables of docs/models.md and benchmarks/README.md.

Usage: .venv/bin/python scripts/models_table.py CORPUS

CORPUS/templates holds NAME.jinja files, an index.json with their special tokens, and the reference
data: conversations.json, expected.jsonl (prompts) and outputs.jsonl (model output).
"""

import json
import re
import sys
from datetime import datetime
from pathlib import Path

from gateway.chat.syntax import Syntax, detect_syntax
from gateway.chat.syntax.prompting import write_calls
from gateway.chat.syntax.reasoning import REASONING_FORMATS, Block
from gateway.chat.template import ChatTemplate
from gateway.config.tool_formats import FORMATS
from gateway.core.errors import InvalidRequest
from gateway.core.events import Finish, Text, collect
from gateway.core.parameters import Json

MODELS_PAGE = Path(__file__).parents[1] / "docs/models.md"
REPORT = Path(__file__).parents[1] / "benchmarks/README.md"
_REFERENCE_TIME = datetime(2026, 1, 15, 12)


class Model:
    """One template of the corpus, loaded with no settings."""

    def __init__(self, corpus: Path, name: str) -> None:
        self.name = name
        self._folder = corpus / "templates"
        self.entry = index(corpus)[name]
        self.template = ChatTemplate(
            (self._folder / self.entry["file"]).read_text("utf-8"),
            {key: self.entry[key] for key in ("bos_token", "eos_token") if self.entry[key]},
            clock=lambda: _REFERENCE_TIME,
            control_tokens="allow",
        )
        self.syntax = self._detect("auto")
        # What the gateway asks of the operator where a template ignores tools.
        self.with_tools = self.syntax if self.syntax.tool_format else self._detect("prompt")

    def _detect(self, setting: str) -> Syntax:
        template = self.template
        ends = [token for token in (self.entry["eos_token"], template.end_of_turn) if token]
        return detect_syntax(
            lambda body: template.render(body).text, template.source, setting, ends
        )

    def rows(self, file: str) -> list[Json]:
        lines = (self._folder / file).read_text("utf-8").split("\n")
        mine = (json.loads(line) for line in lines if f'"{self.name}"' in line)
        return [row for row in mine if row["template"] == self.name]

    def table_row(self) -> list[str]:
        bodies = json.loads((self._folder / "conversations.json").read_text("utf-8"))
        prompts = [
            self._prompt(bodies[row["conversation"]]) == row["prompt"]
            for row in self.rows("expected.jsonl")
            if "prompt" in row
        ]
        outputs = [self._reads(row) for row in self.rows("outputs.jsonl")]
        tools, reasoning = self.with_tools.tool_format, self.syntax.reasoning_format
        return [
            self.name,
            _share(prompts),
            f"`{tools}`" if self.syntax.tool_format else f"`{tools}`, with `prompt`",
            f"`{reasoning}`" if reasoning else "–",
            _share(outputs),
        ]

    def _prompt(self, body: Json) -> str | None:
        try:
            return self.template.render(body).text
        except InvalidRequest:
            return None

    def _reads(self, row: Json) -> bool:
        body = {"messages": [{"role": "user", "content": "Well?"}], "tools": row["tools"]}
        parser = self.with_tools.plan(body).parser(row["prompt_tail"], 0)
        events = [Text(0, row["raw"]), Finish(0, "stop")]
        (choice,) = collect(parser.feed(events) if parser else events).choices
        expected = row["expected"]
        return (
            choice.text.strip() == (expected["content"] or "")
            and choice.reasoning.strip() == (expected["reasoning"] or "")
            and [(call.name, json.loads(call.arguments)) for call in choice.calls.values()]
            == [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
        )


def index(corpus: Path) -> Json:
    return json.loads((corpus / "templates/index.json").read_text("utf-8"))


def models_table(models: list[Model]) -> str:
    rows = [model.table_row() for model in sorted(models, key=lambda model: model.name)]
    return _table(["Template", "Prompts", "Tools", "Reasoning", "Outputs"], rows)


def formats_table() -> str:
    rows = [
        [f"`{name}`", _code(write_calls(config, [("f", {"k": "v"})]))]
        for name, config in sorted(FORMATS.items())
    ]
    return _table(["Name", "A call of `f` with `k` set to `v`"], rows)


def reasoning_table() -> str:
    rows = [
        [
            f"`{name}`",
            _code(f"{each.start}…{each.end}")
            if isinstance(each, Block)
            else f"Messages whose channel or recipient is `{each.reasoning}`",
            _code("…".join(each.wrappers[:2])) if isinstance(each, Block) and each.wrappers else "",
        ]
        for name, each in sorted(REASONING_FORMATS.items())
    ]
    return _table(["Name", "Reasoning", "Removed around the answer"], rows)


def with_table(page: str, name: str, table: str) -> str:
    """`page` with `table` between the two comments that bear `name`."""
    start, end = f"<!-- generated: {name} -->\n", f"\n<!-- end: {name} -->"
    before, _, rest = page.partition(start)
    return before + start + table + rest[rest.index(end) :]


def _share(results: list[bool]) -> str:
    return f"{sum(results)} of {len(results)}" if results else "–"


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    shown = text.replace("\n", "↵").replace("|", r"\|")
    return f"`{shown}`" if fence == "`" else f"{fence} {shown} {fence}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def main(corpus: Path) -> None:
    models = models_table([Model(corpus, name) for name in index(corpus)])
    REPORT.write_text(with_table(REPORT.read_text("utf-8"), "models", models), "utf-8")
    page = MODELS_PAGE.read_text("utf-8")
    page = with_table(page, "formats", formats_table())
    page = with_table(page, "reasoning", reasoning_table())
    MODELS_PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
