"""Rewrites a completion's prompts for a raw route: token ids as text, and `suffix` as a prompt."""

from gateway.backends.screening import refusal
from gateway.core.backend import Backend, Templating
from gateway.core.errors import Unsupported
from gateway.core.requests import TextRequest
from gateway.generation.fitting import PreparedRequest
from gateway.models.files import ModelFiles


def for_raw_route(request: TextRequest, files: ModelFiles | None, backend: Backend) -> TextRequest:
    """The request with prompts that this backend takes. Most requests stay as they are."""
    engine, suffix = backend.capabilities.traits, request.fields.get("suffix")
    is_raw = backend.kind == "completion" and engine.raw
    if is_raw and suffix:
        if filled := with_infill(request, files):
            return filled
        if engine.protocol == "triton" or "suffix" in engine.ignores | engine.completions_ignores:
            raise refusal("suffix", "it needs a `tokenizer` that has fill-in-the-middle tokens")
    elif is_raw and suffix == "":
        # Editors send it at the end of a file, and vLLM refuses even that.
        request = request.with_fields({n: v for n, v in request.fields.items() if n != "suffix"})
    if "token_ids" in backend.handles or all(isinstance(p, str) for p in request.prompts):
        return request
    if not is_raw:
        raise Unsupported("This model takes 'prompt' as text, not token ids.", param="prompt")
    return _ids_as_text(request, files, backend)


def _ids_as_text(request: TextRequest, files: ModelFiles | None, backend: Backend) -> TextRequest:
    """The request for a replica that takes only text, if that text gives it the very same ids."""
    if files is None or files.tokenizer is None:
        raise Unsupported(
            "This model takes 'prompt' as text. For token ids it needs a `tokenizer`.",
            param="prompt",
        )
    tokenizer, adds = files.tokenizer, backend.capabilities.adds_bos is not False
    added = tokenizer.encode(tokenizer.prefix()) if adds else []
    texts = []
    for ids in request.prompts:
        assert not isinstance(ids, str)
        has_bos = ids[: len(added)] == added
        texts.append(tokenizer.decode(ids[len(added) :]))
        if not has_bos or tokenizer.encode(texts[-1], adds) != ids:
            cause = "be tokenised otherwise" if has_bos else f"get a {tokenizer.prefix()} before it"
            raise Unsupported(
                f"This model takes text, and the text of these token ids would {cause}. Send "
                "'prompt' as text; in lm-eval, set tokenized_requests=False.",
                param="prompt",
            )
    return request.with_fields(request.fields | {"prompt": texts})


def with_infill(request: TextRequest, files: ModelFiles | None) -> TextRequest | None:
    """The request with its `suffix` inside each prompt. None if the model has no tokens for it."""
    if files is None or files.infill is None or not request.fields.get("suffix"):
        return None
    fields = dict(request.fields)
    suffix, prompts = fields.pop("suffix"), []
    for name in ("echo", "truncate_prompt_tokens", "prompt_embeds"):
        if fields.get(name):
            raise Unsupported(f"'{name}' cannot be used together with 'suffix'.", param=name)
    for prompt in request.prompts:
        if not isinstance(prompt, str):
            if files.tokenizer is None:
                raise refusal("suffix", "with token ids it needs a tokenizer.json")
            prompt = files.tokenizer.decode(prompt, skip_special_tokens=True)
        prompts.append(files.infill.prompt(prompt, suffix))
    return request.with_fields(fields | {"prompt": prompts[0] if len(prompts) == 1 else prompts})


def add_infill_ends(prepared: PreparedRequest, files: ModelFiles) -> None:
    """End the answer where the middle does, which is not always at the model's usual end token."""
    job, infill = prepared.job, files.infill
    if infill is None or job.fields.get("ignore_eos"):
        return
    end_ids = tuple(dict.fromkeys((*files.end_token_ids, *infill.end_token_ids)))
    job.templating = Templating("", files.adds_bos, end_ids, images=[], kept_markers=())
    if prepared.backend.api == "triton":
        # An ensemble takes no ids, and hides special tokens from the gateway.
        job.fields = job.fields | {"stop": [*job.fields.get("stop", ()), *infill.end_tokens]}


def infill_ends(files: ModelFiles | None) -> tuple[str, ...]:
    """The texts of the tokens that end a middle."""
    return (*files.end_tokens, *files.infill.end_tokens) if files and files.infill else ()
