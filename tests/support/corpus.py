"""Finds the corpus of third-party templates and model output, which the repository leaves out."""

import os
from pathlib import Path

import pytest


def corpus_folder() -> Path:
    """The folder that GATEWAY_CORPUS names. Without one, skips the calling test or module."""
    named = os.environ.get("GATEWAY_CORPUS")
    if not named:
        pytest.skip("GATEWAY_CORPUS names no corpus folder", allow_module_level=True)
    folder = Path(named)
    if not folder.is_dir():
        pytest.fail(f"GATEWAY_CORPUS is {named!r}, which is not a folder")
    return folder
