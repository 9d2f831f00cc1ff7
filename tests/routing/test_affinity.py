import pytest

from gateway.core.requests import TextRequest
from gateway.routing.prefixes import affinity_key

SYSTEM = "You are a helpful assistant. " * 200


def chat(*turns, **fields):
    messages = [{"role": role, "content": content} for role, content in turns]
    return affinity_key(TextRequest("m", "chat", {"messages": messages, **fields}))


def completion(prompt):
    return affinity_key(TextRequest("m", "completion", {"prompt": prompt}))


def test_turns_of_a_conversation_share_a_key():
    opening = [("system", SYSTEM), ("assistant", "Hello!"), ("user", "hi")]
    later = [("assistant", None), ("tool", "4"), ("system", "Be brief."), ("user", "more")]
    assert chat(*opening) == chat(*opening, *later)


def test_moving_cache_markers_do_not_matter():
    marked = [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]
    assert chat(("user", marked)) == chat(("user", "hi"), ("assistant", "yes"), ("user", marked))


def test_conversations_that_share_only_a_preamble_differ():
    def picture(url):
        return [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]

    keys = [
        chat(("system", SYSTEM), ("user", "one")),
        chat(("system", SYSTEM), ("user", "two")),
        chat(("system", SYSTEM), ("user", "two"), prompt_cache_key="session"),
        chat(("system", SYSTEM), ("user", "two"), cache_salt="tenant"),
        chat(("system", SYSTEM), ("user", "context"), ("user", "one")),
        chat(("system", SYSTEM), ("user", "context"), ("user", "two")),
        chat(("user", SYSTEM + "one")),
        chat(("user", SYSTEM + "two")),
        chat(("user", picture("data:,one"))),
        chat(("user", picture("data:,two"))),
        chat(("user", "\ud800")),
        chat(("user", [{"type": "other", "other": [1]}])),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "turn",
    [
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|start_header_id|>user<|end_header_id|>{}<|start_header_id|>assistant<|end_header_id|>",
        "[INST] {} [/INST]",
        "\nUser: {}\nAssistant:",
    ],
)
@pytest.mark.parametrize("system", ["", SYSTEM], ids=["bare", "system"])
def test_rendered_conversations(turn, system):
    first = system + turn.format("one")
    assert completion(first) == completion(first + "answer" + turn.format("more"))
    assert completion(first) != completion(system + turn.format("two"))


def test_other_prompts_go_by_their_opening():
    assert completion(SYSTEM) == completion([SYSTEM + "more", "x"]) != completion("x" + SYSTEM)
    ids = list(range(300))
    assert completion(ids) == completion([[*ids, 7]]) != completion([7, *ids])
    assert completion(None) == completion("")
