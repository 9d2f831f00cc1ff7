"""Real servers. Each starts when a test first asks for it, and lasts for the whole run."""

import pytest

from tests.real.installed import installed
from tests.real.llama_cpp import run_llama_cpp
from tests.real.triton import run_triton
from tests.real.triton_repository import MODELS


@pytest.fixture(scope="session")
def triton_server(tmp_path_factory):
    with run_triton(tmp_path_factory.mktemp("triton"), MODELS) as server:
        yield server


@pytest.fixture
def triton(triton_server):
    """The shared Triton, with nothing left of other tests' replies and requests."""
    triton_server.forget()
    return triton_server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with run_llama_cpp(tmp_path_factory.mktemp("llama"), "smol") as server:
        yield server


@pytest.fixture(scope="session")
def llama_with_bos(tmp_path_factory):
    with run_llama_cpp(tmp_path_factory.mktemp("llama"), "smol-bos") as server:
        yield server


@pytest.fixture(scope="session")
def llama_embeddings(tmp_path_factory):
    flags = ("--embeddings", "--pooling", "mean")
    with run_llama_cpp(tmp_path_factory.mktemp("llama"), "smol", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def smol_tokenizer():
    return str(installed("models/smol"))


@pytest.fixture(scope="session")
def minilm_tokenizer():
    return str(installed("models/minilm"))
