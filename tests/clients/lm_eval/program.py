"""Runs two tiny tasks with lm-eval's `local-completions`, which gets only a model and a URL."""

import json
import sys
from pathlib import Path

import lm_eval
import requests
from lm_eval.tasks import TaskManager

url = sys.argv[1]
DOCUMENTS = [
    {"text": "The capital of France is", "choices": [" Paris", " a banana"], "answer": " Paris"},
    {"text": "One, two, three,", "choices": [" four", " a banana"], "answer": " four"},
]
Path("documents.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
TASK = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "documents.jsonl"}},
    "test_split": "test",
    "doc_to_text": "text",
    "target_delimiter": "",
}
GENERATE = TASK | {
    "task": "generate",
    "output_type": "generate_until",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": [",", "."], "max_gen_toks": 8},
    "metric_list": [{"metric": "exact_match"}],
}
CHOOSE = TASK | {
    "task": "choose",
    "output_type": "multiple_choice",
    "doc_to_choice": "choices",
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def run(task, model, base, **settings):
    settings |= {"model": model, "base_url": f"{base}/v1/completions"}
    try:
        results = lm_eval.simple_evaluate(
            "local-completions",
            settings,
            tasks=[task],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
    except requests.HTTPError as error:
        return error.response.json()["error"]
    return [sample["filtered_resps"] for sample in results["samples"][task["task"]]]


seen = {
    "generated": run(GENERATE, "llama", f"{url}/models/llama"),
    "on_triton": run(GENERATE, "triton", f"{url}/models/triton", batch_size=2),
    "likelihoods": run(CHOOSE, "vllm", f"{url}/models/vllm"),
    "refused": run(CHOOSE, "llama", f"{url}/models/llama", max_retries=1),
}
print(json.dumps(seen))
