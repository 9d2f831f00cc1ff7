"""Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`."""

from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts import Encoder, Front
from gateway.fronts.messages.answer import MessagesEncoder, error_body
from gateway.fronts.messages.request import decode_count, decode_request

__all__ = ["FRONT", "decode_count"]


def _decode(body: Json) -> tuple[TextRequest, Encoder]:
    request = decode_request(body)
    return request, MessagesEncoder(request)


FRONT = Front(_decode, error_body)
