"""Runs agents of the OpenAI Agents SDK, and prints what they did."""

import asyncio
import json
import sys

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

url, model = sys.argv[1:]
client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
agents.set_tracing_disabled(True)
agents.set_default_openai_client(client, use_for_tracing=False)
looked_up = []


class Report(BaseModel):
    city: str
    celsius: int


@agents.function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    looked_up.append(city)
    return "It is 21 degrees Celsius."


async def main():
    agent = agents.Agent(
        name="Forecaster",
        model=model,
        model_settings=agents.ModelSettings(temperature=0, max_tokens=100),
        tools=[get_weather],
        output_type=Report,
    )
    first = await agents.Runner.run(agent, "What is the weather in Paris?")
    # Only the stored response can tell the model which city this is about.
    second = await agents.Runner.run(
        agent.clone(tools=[], output_type=None),
        "Which city did I ask about?",
        previous_response_id=first.last_response_id,
    )
    return {
        "looked_up": looked_up,
        "report": first.final_output.model_dump(),
        "remembered": second.final_output,
    }


print(json.dumps(asyncio.run(main())))
