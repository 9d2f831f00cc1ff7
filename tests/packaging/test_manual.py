"""The manual's links lead somewhere, and the configs of its guides load."""

import os
import re
from unittest import mock

import pytest

from gateway.config.loading import load_config
from tests.support.process import ROOT

PATTERNS = ("*.md", "docs/**/*.md", "benchmarks/**/*.md", "tests/README.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
CONFIGS = [
    pytest.param(config, id=page.stem)
    for page in (ROOT / "docs/quick-start.md", *sorted(ROOT.glob("docs/guides/*.md")))
    for config in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text("utf-8"))
    if not config.startswith("# LiteLLM")
]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("config", CONFIGS)
def test_the_guides_configs_load(config, tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(config, "utf-8")
    secrets = {name: f"secret-{name}" for name in re.findall(r"\$\{(\w+)\}", config)}
    with mock.patch.dict(os.environ, secrets):
        assert load_config(file).models
