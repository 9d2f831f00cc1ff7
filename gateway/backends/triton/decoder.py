"""Reads the answers of the Triton models that give text."""

import codecs
import re
from typing import Any

import orjson

from gateway.backends.completions import logprob_entry
from gateway.backends.documents import (
    WRONG_SHAPE,
    integer,
    parse,
    parse_leniently,
    string,
    wrong_shape,
)
from gateway.backends.failures import triton_failure
from gateway.core.backend import BackendRequest
from gateway.core.errors import DamagedStream, ReplicaError
from gateway.core.events import Event, Extra, Finish, Logprobs, Text, Usage
from gateway.core.parameters import Json

# What Triton itself adds to a model's outputs.
ENVELOPE = frozenset(
    {"id", "model_name", "model_version", "sequence_id", "sequence_start", "sequence_end"}
)
NO_RESPONSE = "The Triton model ended the request without any response."
_BARE = ENVELOPE | {"text_output"}
_UNDERSTOOD = _BARE | {"finish_reason", "num_input_tokens", "num_output_tokens", "logprobs"}
_TURN_MARKER = re.compile(r"<[|｜][^<>\s]{1,40}>|<s>|<start_of_turn>|\[INST\]")
# What decoding may drop from an echo.
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>")
_BROKEN = "\ufffd"
# Lone surrogates, other than those that stand for a byte.
_NO_BYTE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


class TritonDecoder:
    """Reads one answer, whose events hold either new text or all the text so far."""

    def __init__(
        self,
        outgoing: BackendRequest,
        *,
        streamed: bool,
        cumulative: bool,
        echo_is_off: bool,
        decodes_tokens_alone: bool,
    ) -> None:
        self.damaged = self.expects_finish = False
        self._outgoing = outgoing
        self._streamed = streamed
        self._cumulative = cumulative and streamed
        self._echo_is_off = echo_is_off
        self._may_break_characters = decodes_tokens_alone and streamed
        self._answered = False
        self._text_began = False
        self._sent = ""  # Of cumulative text, what has been passed on.
        self._held = ""
        self._utf8: codecs.IncrementalDecoder | None = None
        self._output_tokens = 0

    def decode(self, document: bytes) -> list[Event]:
        try:
            try:
                outputs = orjson.loads(document)
                text = outputs.get("text_output")
            except orjson.JSONDecodeError:
                outputs = parse(document)
                text = self._join_split_characters(document)
            else:
                if self._utf8 and text:
                    text = self._utf8.decode(_scalar(text).encode())
            if text is None and ("error" in outputs or not self._streamed):
                raise triton_failure(200, document)
            self._answered = True
            events = self._read_text(text if type(text) is str else string(_scalar(text or "")))
            return events if outputs.keys() <= _BARE else self._read_reports(outputs, events)
        except WRONG_SHAPE:
            raise wrong_shape(document) from None

    def finish(self) -> list[Event]:
        if not self._answered:
            raise ReplicaError(NO_RESPONSE)
        rest = self._held + (self._utf8.decode(b"", final=True) if self._utf8 else "")
        self._held, self._utf8 = "", None
        return [Text(0, rest)] if rest else []

    def _join_split_characters(self, document: bytes) -> str | None:
        """Triton copies a model's bytes into JSON, so a character may span two events."""
        text = _scalar(parse_leniently(document).get("text_output"))
        if text is None:
            return None
        data: bytes = _NO_BYTE.sub(_BROKEN, text).encode("utf-8", "surrogateescape")
        if self._cumulative:
            return data.decode(errors="replace")
        self._utf8 = self._utf8 or codecs.getincrementaldecoder("utf-8")("replace")
        return self._utf8.decode(data)

    def _read_text(self, text: str) -> list[Event]:
        if text and not self._text_began:
            self._text_began = True
            self._refuse_echo(text)
        if not self._streamed:
            text = self._undelivered(text)
        elif self._cumulative and text:
            text = self._new_part(text)
        elif _BROKEN in text:
            if self._may_break_characters:
                raise DamagedStream(self._outgoing.fields)
            self.damaged = True
        return [Text(0, text)] if text else []

    def _undelivered(self, text: str) -> str:
        """A broken stream is asked for again, whole and with its seed, so it begins the same."""
        if not text.startswith(self._outgoing.delivered):
            raise DamagedStream(self._outgoing.fields)
        return text.removeprefix(self._outgoing.delivered)

    def _new_part(self, text: str) -> str:
        # A final U+FFFD is usually half a character, which the next event completes.
        settled = text.rstrip(_BROKEN)
        self._held = text[len(settled) :]
        start = len(self._sent)
        if self._held and len(settled) < start and self._sent.startswith(settled):
            # SentencePiece replaces a whole run of bytes until its last character is complete.
            self._held = _BROKEN
            return ""
        if not settled.startswith(self._sent):
            if not self._outgoing.stream:
                raise DamagedStream(self._outgoing.fields)
            self.damaged = True
            pairs = enumerate(zip(settled, self._sent, strict=False))
            start = next((at for at, (new, old) in pairs if new != old), len(settled))
        self._sent = settled
        return settled[start:]

    def _refuse_echo(self, text: str) -> None:
        """An echo is decoded from tokens, so it cannot be cut off reliably."""
        prompt = self._outgoing.fields["prompt"]
        if len(text) * 8 < len(prompt):
            return
        # A model may well repeat a plain prompt, but not one with turn markers.
        if self._echo_is_off and not _TURN_MARKER.search(prompt):
            return
        essence = _essence(prompt)
        if essence and _essence(text).startswith(essence):
            raise ReplicaError(
                "The Triton model repeats the prompt before its answer. Set "
                "`exclude_input_in_output` to true in its configuration."
            )

    def _read_reports(self, outputs: Json, texts: list[Event]) -> list[Event]:
        if "error" in outputs:
            raise triton_failure(200, orjson.dumps(outputs))
        events: list[Event] = []
        if self._outgoing.api == "triton" and not outputs.keys() <= _UNDERSTOOD:
            unknown = {name: value for name, value in outputs.items() if name not in _UNDERSTOOD}
            events.append(Extra(0, "triton", "top", unknown))
        if logprobs := outputs.get("logprobs"):
            events += self._read_logprobs(_scalar(logprobs))
        events += texts
        if (count := outputs.get("num_output_tokens")) is not None:
            # Each event counts its own tokens, even where `accumulate_tokens` repeats the text.
            self._output_tokens += integer(_scalar(count))
            if (prompt_tokens := outputs.get("num_input_tokens")) is not None:
                events.append(Usage(integer(_scalar(prompt_tokens)), self._output_tokens))
        reason = _scalar(outputs.get("finish_reason"))
        if reason in ("abort", "error", "cancelled", "timeout"):
            raise ReplicaError(f"The replica gave up on the answer (finish reason '{reason}').")
        if reason == "None":
            # A model that says it has not finished yet will say when it has.
            self.expects_finish = self._streamed
        elif reason:
            events += [*self.finish(), Finish(0, string(reason))]
        return events

    def _read_logprobs(self, text: str) -> list[Event]:
        """Each event has the new positions only. At each, the chosen token comes first."""
        tokens = []
        for position in parse_leniently(text.encode()) or ():
            top = [self._candidate(*item) for item in position.items()]
            tokens.append(top[0] | {"top_logprobs": top})
        return [Logprobs(0, tokens)] if tokens else []

    def _candidate(self, token_id: str, token: Json) -> Json:
        # A token that is half a character, or special, may have no text.
        entry = logprob_entry(token["decoded_token"] or "", token["logprob"])
        if self._outgoing.api == "triton":
            entry |= {"id": int(token_id), "rank": token.get("rank")}
        return entry


def _scalar(output: Any) -> Any:
    """Triton writes an output of one element as a scalar, but other servers keep the array."""
    if isinstance(output, list) and len(output) <= 1:
        return output[0] if output else None
    return output


def _essence(text: str) -> str:
    return "".join(_SPECIAL_TOKEN.sub("", text).split())
