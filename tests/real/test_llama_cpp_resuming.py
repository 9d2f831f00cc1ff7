"""A relayed chat outlives the real llama.cpp server that began it."""

import psutil
import pytest

from tests.real.llama_cpp import run_llama_cpp
from tests.support.fleet import Served, preferred

pytestmark = pytest.mark.real

# Prefill and decoding differ by about 0.01 in log-probability, enough to flip a near tie.
# In this answer every token leads by 0.5 or more.
QUESTION = "List the twelve months of the year, each on a line of its own."
OPTIONS = {"temperature": 0, "max_tokens": 48}
NO_STORE = {"cache-control": "no-store"}


def process_of(server):
    port = server.url.rpartition(":")[2]
    return next(child for child in psutil.Process().children() if port in child.cmdline())


@pytest.mark.parametrize("marker", ["content", r"\n"], ids=["early", "after a line break"])
def test_a_killed_replicas_answer_is_that_of_an_unbroken_run(stage, tmp_path, llama, marker):
    first = stage.start(run_llama_cpp(tmp_path, "smol"))
    config = {"models": {"smol": {"backends": [preferred(first), llama.url]}}}
    model = Served(stage.gateway(config), "smol")
    unbroken = model.send(True, QUESTION, headers=NO_STORE, **OPTIONS).answer()

    victim = process_of(first)
    pending = model.send(True, QUESTION, headers=NO_STORE, **OPTIONS).read_until(marker)
    victim.kill()
    answer = pending.answer()
    assert model.log_of(pending)["resumes"] == 1
    assert answer.summary == unbroken.summary
