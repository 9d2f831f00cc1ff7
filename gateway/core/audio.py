"""A request for a transcript or for speech, which the gateway passes on unread."""

from typing import Protocol

from gateway.core.parameters import Json


class AudioBody(Protocol):
    content_type: str
    fields: Json  # A form's are its texts, and True for each file.

    def written(self, model: str, fields: Json) -> bytes:
        """The body for that model. `fields` may lack some of its own, and may add others."""
