"""Extracts an object with instructor, whole and streamed, and prints both.

By default it asks for a call of a named tool.
"""

import json
import sys

import instructor
from openai import OpenAI
from pydantic import BaseModel

url, model = sys.argv[1:]
client = instructor.from_openai(OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0))


class Person(BaseModel):
    name: str
    age: int


request = {
    "model": model,
    "messages": [{"role": "user", "content": "Maria is 34 years old."}],
    "response_model": Person,
    "temperature": 0,
    "max_tokens": 100,
}
whole = client.create(**request)
*_, streamed = client.create_partial(**request)
print(json.dumps({"whole": whole.model_dump(), "streamed": streamed.model_dump()}))
