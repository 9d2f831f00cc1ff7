"""Runs a Pydantic AI agent with a tool and an output type, and prints what it did.

By default it asks for the output as a call of a tool of its own, with `tool_choice: required`.
"""

import json
import os
import sys

from pydantic import BaseModel
from pydantic_ai import Agent

url, model = sys.argv[1:]
os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
Agent.instrument_all(False)
looked_up = []


class Report(BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    looked_up.append(city)
    return "It is 21 degrees Celsius."


agent = Agent(
    f"openai:{model}",
    tools=[get_weather],
    output_type=Report,
    model_settings={"temperature": 0, "max_tokens": 100},
)
report = agent.run_sync("What is the weather in Paris?").output
print(json.dumps({"looked_up": looked_up, "report": report.model_dump()}))
