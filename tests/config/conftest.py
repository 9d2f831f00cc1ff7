import os
from unittest import mock

import pytest

from gateway.config.loading import ConfigError, load_config


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.yaml"


@pytest.fixture
def load(file):
    """Loads text or bytes as a file, with the given environment alone."""

    def load(content, **environment):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        with mock.patch.dict(os.environ, environment, clear=True):
            return load_config(file)

    return load


@pytest.fixture
def report(load, file):
    """The lines that explain why it does not load, less the file's name that starts each."""

    def report(content, **environment):
        with pytest.raises(ConfigError) as raised:
            load(content, **environment)
        lines = str(raised.value).splitlines()
        assert all(line.startswith(f"{file}:") for line in lines)
        return [line.removeprefix(f"{file}:").strip() for line in lines]

    return report
