"""Runs a tool loop through each of LangChain's three routes, and prints what came back."""

import functools
import json
import operator
import sys

from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, name = sys.argv[1:]
options = {"model": name, "api_key": "none", "max_retries": 0, "max_tokens": 300}
models = {
    "chat": ChatOpenAI(base_url=f"{url}/v1", stream_usage=True, **options),
    "responses": ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, **options),
    "messages": ChatAnthropic(base_url=url, **options),
}


@tool
def get_weather(city: str) -> str:
    """Looks out of the window."""
    return f"21 degrees in {city}"


def loop(ask):
    question = HumanMessage("Weather in Paris?")
    first = ask([question])
    results = [get_weather.invoke(call) for call in first.tool_calls]
    last = ask([question, first, *results])
    return {
        "calls": [[call["name"], call["args"]] for call in first.tool_calls],
        "text": last.text,
        "output_tokens": last.usage_metadata["output_tokens"],
    }


def check(model):
    agent = model.bind_tools([get_weather])
    seen = {
        "whole": loop(agent.invoke),
        "streamed": loop(lambda messages: functools.reduce(operator.add, agent.stream(messages))),
    }
    try:
        model.invoke("long " * 5000)
    except ContextOverflowError:
        seen["overflow"] = True
    return seen


embedder = OpenAIEmbeddings(
    model="embedder", base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False
)
answers = {api: check(model) for api, model in models.items()}
question = [HumanMessage("Weather in Paris?")]
answers["counted"] = models["messages"].get_num_tokens_from_messages(question)
print(json.dumps(answers | {"vectors": embedder.embed_documents(["one", "three"])}))
