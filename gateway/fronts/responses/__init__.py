"""OpenAI's Responses API: `/v1/responses`, with or without stored responses."""

from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts import Encoder, Front
from gateway.fronts.responses.answer import ResponsesEncoder, error_body
from gateway.fronts.responses.request import decode_request

__all__ = ["FRONT"]


def _decode(body: Json) -> tuple[TextRequest, Encoder]:
    request, toolbox = decode_request(body)
    return request, ResponsesEncoder(body, toolbox)


# For a request that has no use for the store.
FRONT = Front(_decode, error_body)
