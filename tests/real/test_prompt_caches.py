"""`adaptive` keeps conversations on the real llama.cpp server that has their prompt cached."""

import random

import pytest

from tests.real.llama_cpp import run_llama_cpp

pytestmark = pytest.mark.real

TOPICS = ["rivers", "bread", "chess", "owls"]


def test_conversations_hit_their_prompt_caches(stage, tmp_path_factory):
    servers = [
        stage.enter_context(run_llama_cpp(tmp_path_factory.mktemp("llama"), "smol", "--metrics"))
        for _ in range(2)
    ]
    model = {"backends": [server.url for server in servers], "balance": "adaptive"}
    gateway = stage.gateway({"models": {"smol": model}})
    chats = {topic: [] for topic in TOPICS}
    homes, prompt_tokens, chance = {}, {}, random.Random(1)
    for turn in range(3):
        for topic in chance.sample(TOPICS, len(TOPICS)):
            question = "Go on." if turn else f"On {topic}: " + f"tell me more about {topic}. " * 25
            chats[topic].append({"role": "user", "content": question})
            raw = gateway.openai.chat.completions.with_raw_response.create(
                model="smol", messages=chats[topic], max_tokens=4
            )
            answer, replica = raw.parse(), raw.headers["x-gateway-backend"]
            chats[topic].append({"role": "assistant", "content": answer.choices[0].message.content})
            assert homes.setdefault(topic, replica) == replica
            cached = answer.usage.prompt_tokens_details.cached_tokens
            assert cached >= prompt_tokens.get(topic, 0)
            prompt_tokens[topic] = answer.usage.prompt_tokens
    assert len(set(homes.values())) == 2
