"""The pinned requirements, which `scripts/lock` writes."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
RUNTIME = PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]["otel"]
DEV = PYPROJECT["dependency-groups"]["dev"]


def pins(name):
    lines = (ROOT / f"requirements/{name}.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("requirements/*.txt")))
def test_each_line_is_a_name_and_one_public_version(name):
    for pin in pins(name):
        (specifier,) = pin.specifier
        assert (pin.url, specifier.operator) == (None, "==")
        assert "+" not in specifier.version


@pytest.mark.parametrize(
    ("name", "wanted"), [("gateway", RUNTIME + EXTRAS), ("dev", RUNTIME + EXTRAS + DEV)]
)
def test_pins_satisfy_pyproject(name, wanted):
    versions = {pin.name: next(iter(pin.specifier)).version for pin in pins(name)}
    for requirement in map(Requirement, wanted):
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run scripts/lock"


def test_the_files_that_share_an_environment_agree():
    assert set(pins("gateway")) <= set(pins("dev"))
