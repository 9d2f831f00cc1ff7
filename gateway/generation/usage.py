"""Token counts: the replicas' where they report them, else the tokenizer's. Never invented."""

from gateway.core.concurrency import off_loop_if_large
from gateway.core.errors import InvalidRequest
from gateway.core.events import Usage
from gateway.core.parameters import Json
from gateway.generation.fitting import count_prompt
from gateway.generation.preparing import Translation, with_infill


async def count_generated(translation: Translation, pieces: list[str]) -> int:
    """The tokens from the current replica. Each piece that it sent was at least one."""
    tokenizer = translation.model.tokenizer
    if tokenizer is None:
        return len(pieces)
    text = "".join(pieces)
    return max(await off_loop_if_large(len(text), lambda: tokenizer.count(text)), len(pieces))


class UsageSum:
    """Adds up a generation's tokens. A prompt counts once, however many choices it has."""

    __slots__ = ("complete", "completion", "details", "prompts")

    def __init__(self) -> None:
        self.prompts: dict[int, int] = {}
        self.completion = 0
        self.details: list[Json | None] = []
        self.complete = True

    def add_prompts(self, numbers: list[int], tokens: int) -> None:
        """`tokens` covers the prompts with these numbers together."""
        if numbers[0] not in self.prompts:
            self.prompts |= dict.fromkeys(numbers, 0) | {numbers[0]: tokens}

    def add(self, reported: Usage) -> None:
        self.completion += reported.completion_tokens
        self.details.append(reported.details)

    def add_unreported(self, tokens: int) -> None:
        self.completion += tokens
        self.details.append(None)

    def take_back(self, tokens: int) -> None:
        """Leave out the tokens of a try that failed before the client saw any of it."""
        self.completion -= tokens

    async def total(self, translation: Translation, prompts: int) -> Usage | None:
        if not self.complete:
            return None
        if len(self.prompts) < prompts:
            uncounted = [number for number in range(prompts) if number not in self.prompts]
            size = translation.request.size
            counted = await off_loop_if_large(size, lambda: _count(translation, uncounted))
            if counted is None:
                return None
            self.prompts[uncounted[0]] = counted
        # Details, such as cached tokens, cannot be added up over replicas.
        details = self.details[0] if len(self.details) == 1 else None
        return Usage(sum(self.prompts.values()), self.completion, details)


def _count(translation: Translation, numbers: list[int]) -> int | None:
    request, tokenizer = translation.request, translation.model.tokenizer
    if tokenizer is None or request.fields.get("prompt_embeds"):
        return None
    try:
        request = with_infill(request, translation.model.files) or request
        prompts = [translation.chat_prompt()] if request.kind == "chat" else request.prompts
    except InvalidRequest:
        return None
    kept = request.fields.get("truncate_prompt_tokens") or 0
    counts = (count_prompt(tokenizer, prompts[number]) for number in numbers)
    return sum(min(count, kept) if kept > 0 else count for count in counts)
