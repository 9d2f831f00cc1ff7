import tracemalloc

import pytest

from gateway.core.requests import TextRequest
from gateway.routing.prefixes import PrefixIndex, fingerprint

TEXT = " ".join(f"word{number}" for number in range(3000))


def chat(*contents, adapter=None, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    return fingerprint(TextRequest("m", "chat", {"messages": messages, **fields}), adapter)


def completion(prompt):
    return fingerprint(TextRequest("m", "completion", {"prompt": prompt}))


def picture(data):
    return [{"type": "image_url", "image_url": {"url": f"data:,{data}"}}]


def shared(one, other):
    """The share of `one` that a replica which was sent `other` is taken to hold."""
    index = PrefixIndex()
    index.add(other.hashes, "replica", 0)
    _, runs = index.find(one.hashes)
    return runs[-1][0] / one.size if runs else 0


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (chat(TEXT, "Yes.", "More?"), chat(TEXT)),
        (chat(TEXT + " Who?"), chat(TEXT + " Why?")),
        (chat([{"type": "text", "text": TEXT, "cache_control": {}}]), chat(TEXT)),
        (chat(picture("a" * 10**6), TEXT), chat(picture("a" * 10**6), TEXT, "And?")),
        (completion(TEXT + " Who?"), completion([TEXT, "other"])),
        (completion(list(range(9000))), completion(list(range(8990)))),
        (completion("\ud800" + TEXT), completion("\ud800" + TEXT)),
    ],
)
def test_common_prefixes_are_found(one, other):
    assert 0.9 < shared(one, other) <= 1


@pytest.mark.parametrize(
    "other",
    [
        chat("!" + TEXT),
        chat(TEXT, cache_salt="tenant"),
        chat(TEXT, adapter="sql"),
        chat(TEXT, tools=[{"type": "function", "function": {"name": "f"}}]),
        chat(picture("a"), TEXT),
    ],
)
def test_what_a_cache_would_not_share_is_not_shared(other):
    assert shared(chat(TEXT), other) == 0


def test_odd_and_huge_prompts():
    assert chat(picture("a" * 10**7)).size < 5000
    assert completion([-1, 2**40]).size == 8
    assert completion(None).size == 0
    huge = completion("x" * 10**7)
    assert (huge.size, len(huge.hashes) < 200) == (10**7, True)


def test_each_replica_is_credited_with_what_it_was_sent():
    index = PrefixIndex()
    index.add(completion(TEXT).hashes, "long", 1)
    index.add(completion(TEXT[:300]).hashes, "short", 2)
    _, runs = index.find(completion(TEXT).hashes)
    assert [holders for _, holders in runs] == [{"long": 1, "short": 2}, {"long": 1}]
    assert runs[0][0] == 288


def test_memory_is_bounded_and_what_is_in_use_stays():
    index, kept = PrefixIndex(), completion(TEXT).hashes
    for number in range(5000):
        index.add(list(range(50 * number, 50 * number + 50)), "a", number)
        if number % 100 == 0:
            index.add(kept, "b", number)
    assert len(index) < 17_000
    assert index.find(kept)[1]
    assert not index.find(list(range(50)))[1]


@pytest.mark.parametrize(
    "contents",
    [[picture("a") * 100_000], ["a" * 2**24], ["a" * 2000] * 10_000],
    ids=["tiny pictures", "one text", "many messages"],
)
def test_a_huge_chat_takes_little_memory_to_hash(contents):
    messages = [{"role": "user", "content": content} for content in contents]
    request = TextRequest("m", "chat", {"messages": messages}, size=2**25)
    tracemalloc.start()
    try:
        found = fingerprint(request)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**23
    assert found.size == request.size and found.hashes
