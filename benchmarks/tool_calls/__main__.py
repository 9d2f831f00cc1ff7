"""Scores tool prompts on a real model, through the gateway and through llama.cpp's own chat route.

    python -m benchmarks.tool_calls [--route ROUTE]... [CATEGORY ...]

It needs what `scripts/test --real` installs. README.md beside this file has the method and results.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.tool_calls.cases import CASES
from tests.real.llama_cpp import run_granite
from tests.support.process import Gateway

DIRECT = "direct"
# The gateway has a model for each, under the same name.
APIS = ("completions", "chat")


def canonical(value):
    """Text that differs only where the meaning does: case and the order of keys do not count."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False).lower()


def is_right(expected, response):
    if response.status_code != 200:
        return False
    message = response.json()["choices"][0]["message"]
    content = message.get("content") or ""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    try:
        if isinstance(expected, list):
            calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
            return sorted(map(canonical, calls)) == sorted(map(canonical, expected))
        if isinstance(expected, dict):
            return not functions and canonical(json.loads(content)) == canonical(expected)
    except ValueError:
        return False
    return not functions and expected.lower() in content.lower()


def score(cases, urls):
    """How many of the cases each route got right. Wrong answers are printed to stderr."""
    right = Counter()
    with httpx.Client(timeout=600, trust_env=False) as http:
        for case in cases:
            for route, url in urls.items():
                body = {"model": route, **case.request()}
                response = http.post(f"{url}/v1/chat/completions", json=body)
                if is_right(case.expected, response):
                    right[route] += 1
                else:
                    said = response.json()["choices"][0] if response.is_success else response.text
                    print(f"wrong on {route}: {case.question} {said}", file=sys.stderr)
    return right


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tool_calls", description=__doc__.split("\n")[0]
    )
    parser.add_argument("category", nargs="*", help=f"{'; '.join(CASES)}. All by default")
    parser.add_argument(
        "--route",
        action="append",
        choices=(DIRECT, *APIS),
        help="llama.cpp's chat route, or the gateway with this `api`. Default: the first two",
    )
    arguments = parser.parse_args()
    names, routes = arguments.category or list(CASES), arguments.route or [DIRECT, APIS[0]]
    if unknown := set(names) - CASES.keys():
        parser.error(f"no such category: {', '.join(sorted(unknown))}")
    behind = []
    with tempfile.TemporaryDirectory() as folder, run_granite(Path(folder)) as llama:
        model = {"backends": [llama.url], "model": "granite", "tokenizer": llama.tokenizer}
        models = {api: model | {"api": api, "cache": {"mode": "off"}} for api in APIS}
        with Gateway(folder, {"models": models}) as gateway:
            urls = {route: llama.url if route == DIRECT else gateway.url for route in routes}
            print(f"| Category | Prompts | {' | '.join(routes)} |")
            print("| --- " * (len(routes) + 2) + "|")
            for name in names:
                right = score(CASES[name], urls)
                counts = " | ".join(str(right[route]) for route in routes)
                print(f"| {name} | {len(CASES[name])} | {counts} |", flush=True)
                if any(right[route] < right[DIRECT] for route in routes):
                    behind.append(name)
    if behind:
        sys.exit(f"The gateway is behind llama.cpp in: {', '.join(behind)}")


if __name__ == "__main__":
    main()
