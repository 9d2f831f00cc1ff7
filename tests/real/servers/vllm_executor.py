"""Stands in for vLLM's GPU workers: all else in the server is real.

The prompt dictates the answer:

    SAY[[text]]     this text, then the end of the turn; the last one in the prompt counts
    SAYHEX[[6869]]  the same in hexadecimal UTF-8, for text that a template or gateway would escape
    !forever        never ends
    !slow           never ends, at 100 ms a token
    !crash          the engine fails at the fourth token, and the server exits
    !adapter        the name of the request's LoRA adapter, or "none"
    anything else   "Hello world é€😀!"

A pooling model gives fixed numbers.
"""

import itertools
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from transformers import AutoTokenizer
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput


def dictated_text(prompt):
    found = re.findall(r"SAY(HEX)?\[\[(.*?)\]\]", prompt, re.DOTALL)
    if not found:
        return "Hello world é€😀!"
    is_hex, text = found[-1]
    return bytes.fromhex(text).decode() if is_hex else text


@dataclass
class Generation:
    prompt: str
    tokens: Iterator[int]
    unread: int  # Tokens of the prompt that the scheduler has yet to hand over.
    written: int = 0

    def step(self, scheduled):
        self.unread -= scheduled
        if self.unread > 0:
            return []
        self.written += 1
        if "!crash" in self.prompt and self.written == 4:
            raise RuntimeError("scripted engine failure")
        time.sleep(0.1 if "!slow" in self.prompt else 0.01)
        return [next(self.tokens)]


class ScriptedWorker:
    """The calls that the engine makes of a worker and needs an answer to."""

    def __init__(self, model, cache):
        self._model = model
        self._cache = cache
        self._tokenizer = AutoTokenizer.from_pretrained(model.tokenizer)
        self._generations = {}

    def get_supported_tasks(self):
        if self._model.runner_type != "pooling":
            return ("generate",)
        return ("classify",) if "Classification" in self._model.architecture else ("embed",)

    def get_supported_kv_cache_layouts(self):
        return [layout.name for layout in CPUAttentionBackend.supported_kv_cache_layouts()]

    def determine_available_memory(self):
        return 2**24

    def get_kv_cache_spec(self):
        layer = FullAttentionSpec(
            block_size=self._cache.block_size, num_kv_heads=1, head_size=64, dtype=torch.float16
        )
        return {"layer.0": layer}

    def execute_model(self, step):
        scheduled = step.num_scheduled_tokens
        ids = list(scheduled)
        positions = {request: position for position, request in enumerate(ids)}
        if self._model.runner_type == "pooling":
            return ModelRunnerOutput(ids, positions, pooler_output=[self._pooled() for _ in ids])
        for request in step.finished_req_ids:
            self._generations.pop(request, None)
        for request in step.scheduled_new_reqs:
            self._generations[request.req_id] = self._begin(request)
        tokens = [self._generations[request].step(scheduled[request]) for request in ids]
        return ModelRunnerOutput(ids, positions, sampled_token_ids=tokens)

    def _pooled(self):
        if self.get_supported_tasks() == ("classify",):
            return torch.full([self._model.hf_config.num_labels], 0.75)
        return torch.tensor([0.5, -0.5, 0.5, -0.5])

    def _begin(self, request):
        prompt = self._tokenizer.decode(request.prompt_token_ids)
        if re.search("!(forever|slow|crash)", prompt):
            tokens = itertools.cycle(self._encode(" t"))
        else:
            adapter = request.lora_request.lora_name if request.lora_request else "none"
            text = adapter if "!adapter" in prompt else dictated_text(prompt)
            end = itertools.repeat(self._tokenizer.eos_token_id)
            tokens = itertools.chain(self._encode(text), end)
        unread = len(request.prompt_token_ids) - request.num_computed_tokens
        return Generation(prompt, tokens, unread)

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)


class ScriptedExecutor(Executor):
    def _init_executor(self):
        self._worker = ScriptedWorker(self.model_config, self.cache_config)

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        if method == "compile_or_warm_up_model":
            return []
        call = getattr(self._worker, method, None)
        result = Future()
        try:
            result.set_result(call(*args) if call else None)
        except Exception as error:
            result.set_exception(error)
        return [result] if non_block else [result.result()]
