"""When clients of two APIs must not share a cached answer, though their fields are equal."""

from gateway.chat.repairs import for_unseen_template
from gateway.core.requests import TextRequest


def depends_on_api(request: TextRequest) -> bool:
    """Whether some replica would be asked differently, had it come as chat or completions."""
    if request.api == "triton":
        # It has other defaults for the token limit and for sampling.
        return True
    if request.api == "messages" and request.stop:
        # Only for this API is Triton asked which stop string matched.
        return True
    if request.kind == "completion" or request.api == "chat":
        return False
    return for_unseen_template(request.messages) != request.messages
