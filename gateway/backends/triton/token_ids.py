"""TensorRT-LLM's core model, which takes and gives token ids.

Its ensemble decodes each streamed token alone, which loses spaces and breaks characters, and it
hides special tokens and counts. With the gateway's own tokenizer, none of that happens.
"""

from array import array
from dataclasses import replace
from itertools import accumulate

from gateway.backends.documents import WRONG_SHAPE, integer, parse, wrong_shape
from gateway.backends.failures import triton_failure
from gateway.backends.triton.decoder import ENVELOPE, NO_RESPONSE
from gateway.backends.triton.dialects import TensorRTEnsemble, is_on
from gateway.config.models import TritonConfig
from gateway.core.backend import BackendRequest, Decoder
from gateway.core.capabilities import Capabilities
from gateway.core.errors import InvalidRequest, ReplicaError, Unsupported
from gateway.core.events import Event, Extra, Finish, Text, Usage
from gateway.core.parameters import Json
from gateway.core.tokens import Detokenizer, Tokenizer, Vocabulary

# Fields that the gateway's tokenizer honours.
_DONE_HERE = frozenset(
    {
        *("stop_token_ids", "ignore_eos", "bad_words", "add_special_tokens"),
        *("skip_special_tokens", "spaces_between_special_tokens"),
    }
)
_UNDERSTOOD = ENVELOPE | {"output_ids", "sequence_length", "num_input_tokens", "num_output_tokens"}


class TensorRTCore(TensorRTEnsemble):
    """The dialect of the model `tensorrt_llm`: the ensemble's options, under other names."""

    stream_switch = "streaming"
    names = {
        name: inputs
        for name, inputs in TensorRTEnsemble.names.items()
        if name not in ("stop", "bad_words")
    } | {
        "max_tokens": ("request_output_len",),
        "top_k": ("runtime_top_k",),
        "top_p": ("runtime_top_p",),
        "min_p": ("runtime_min_p", "min_p"),
        "length_penalty": ("len_penalty",),
    }
    reserved = ("input_ids", "input_lengths", "request_output_len", "num_return_sequences")
    handles = frozenset({"token_ids"})
    reports = ()  # Ids can be counted.

    def knows(self, name: str) -> bool:
        """Whether a field that the ensemble takes can be given to the core instead."""
        return name in self.present or name in self.names or name in _DONE_HERE

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        if not (self.vocabulary and self.vocabulary.tokenizer and self._model_end_ids(outgoing)):
            raise Unsupported(
                "This Triton model takes token ids. Set a `tokenizer` for it that has a "
                "tokenizer.json and names its `eos_token`.",
                param="model",
            )
        dropped = super().screen(outgoing)
        # A large request is screened off the event loop, so this is the time to tokenise.
        self._prompt_ids(outgoing)
        return dropped

    def takes(self, name: str, outgoing: BackendRequest) -> bool:
        return name in _DONE_HERE or super().takes(name, outgoing)

    def can_stream(self, outgoing: BackendRequest) -> bool:
        # Beam search changes its mind about earlier tokens.
        return self.capabilities.decoupled and outgoing.fields.get("beam_width", 1) == 1

    def needs_cancelling(self, stream: bool) -> bool:
        return not stream

    def prompt(self, outgoing: BackendRequest, stream: bool) -> Json:
        ids, fields = self._prompt_ids(outgoing), outgoing.fields
        inputs: Json = {"input_ids": ids.tolist(), "input_lengths": len(ids)}
        ends = self._end_ids(outgoing)
        if ends:
            inputs["end_id"] = ends[0]
        stops = [[token_id] for token_id in (*ends[1:], *(fields.get("stop_token_ids") or ()))]
        decode = self._tokenizer.decode
        for word in self._words(fields.get("stop")):
            # A stream is simply closed at a stop string, unless that has a hidden special token.
            if word[0] not in ends and (not stream or decode(word, True) != decode(word)):
                stops.append(word)
        for name, words in (("stop", stops), ("bad", self._words(fields.get("bad_words"), " "))):
            if words:
                inputs[f"{name}_words_list"] = _word_list(words)
        return inputs

    def decoder(self, outgoing: BackendRequest, stream: bool) -> Decoder:
        fields, prompt = outgoing.fields, self._prompt_ids(outgoing)
        opens_turn = outgoing.templating and outgoing.templating.opens_turn_at == len(
            fields["prompt"]
        )
        detokenizer = self._tokenizer.detokenizer(
            skip_special_tokens=self._skips_special(outgoing), continues=not opens_turn
        )
        ends: dict[int, int | None] = {n: n for n in fields.get("stop_token_ids") or ()}
        ends |= dict.fromkeys(self._end_ids(outgoing))
        echoes = not (stream or self.can_turn_echo_off) and not is_on(
            self.capabilities.parameters, self.echo_switch, default=False
        )
        return _TokenDecoder(detokenizer, ends, len(prompt), echoes, outgoing.api == "triton")

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self.vocabulary and self.vocabulary.tokenizer
        return self.vocabulary.tokenizer

    def _end_ids(self, outgoing: BackendRequest) -> list[int]:
        """The tokens that end this answer. The first is the engine's `end_id`."""
        ids = [] if outgoing.fields.get("ignore_eos") else self._model_end_ids(outgoing)
        if type(given := outgoing.fields.get("end_id")) is not int:
            return ids
        # It replaces the model's, as it does in the ensemble. A chat still ends with its turn.
        return [given, *ids] if outgoing.templating else [given]

    def _model_end_ids(self, outgoing: BackendRequest) -> list[int]:
        assert self.vocabulary
        given = outgoing.templating and outgoing.templating.end_token_ids
        ids, steps = list(given or self.vocabulary.end_token_ids), self.capabilities.steps
        if steps and steps.end_id is not None and steps.end_id not in ids:
            ids.append(steps.end_id)
        return ids

    def _skips_special(self, outgoing: BackendRequest) -> bool:
        if outgoing.templating and outgoing.templating.kept_markers:
            return False
        if (asked := outgoing.fields.get("skip_special_tokens")) is not None:
            return bool(asked)
        settings = self.capabilities.parameters
        return bool(outgoing.templating) or is_on(settings, "skip_special_tokens", default=True)

    def _prompt_ids(self, outgoing: BackendRequest) -> "array[int]":
        prompt = outgoing.fields["prompt"]
        if outgoing.tokenized and outgoing.tokenized[0] is prompt:
            return outgoing.tokenized[1]
        if isinstance(prompt, str):
            adds = outgoing.fields.get("add_special_tokens")
            if adds is None:
                has_bos = outgoing.templating and outgoing.templating.bos
                adds = not has_bos and self.capabilities.adds_bos is not False
            ids = self._tokenizer.encode(prompt, adds)
        else:
            # An id beyond the embedding table can bring the engine down.
            self._tokenizer.require_known(ids := prompt)
        if not ids:
            raise InvalidRequest("The prompt must not be empty.", param="prompt")
        outgoing.tokenized = prompt, array("i", ids)
        return outgoing.tokenized[1]

    def _words(self, texts: list[str] | None, other_start: str = "") -> list[list[int]]:
        """The ids of each text that has any, also after `other_start`."""
        spellings = dict.fromkeys(
            start + text for text in texts or () for start in ("", other_start) if text
        )
        encoded = ((text, self._tokenizer.encode(text)) for text in spellings)
        decode = self._tokenizer.decode
        return [ids for text, ids in encoded if ids and text.strip(" ") in decode(ids)]


def core_behind(
    capabilities: Capabilities, config: TritonConfig, vocabulary: Vocabulary | None
) -> TensorRTCore | None:
    """The core of an ensemble or BLS model, if the gateway can do the work of the other steps."""
    steps = capabilities.steps
    if not (config.token_ids and steps and steps.core) or why_steps_are_needed(
        capabilities, vocabulary
    ):
        return None
    core = replace(
        steps.core, adds_bos=capabilities.adds_bos, parameters=capabilities.parameters, steps=steps
    )
    return TensorRTCore(core, config, vocabulary)


def why_steps_are_needed(capabilities: Capabilities, vocabulary: Vocabulary | None) -> str | None:
    """Why the gateway cannot do the work of the steps around a core model; None if it can."""
    steps, tokenizer = capabilities.steps, vocabulary.tokenizer if vocabulary else None
    if not (steps and steps.stock):
        return "its steps are not NVIDIA's usual three"
    if tokenizer is None:
        return "it has no `tokenizer` with a tokenizer.json"
    if steps.sample_ids is None:
        return "its preprocessing did not answer"
    ids = tokenizer.encode(steps.sample, capabilities.adds_bos is not False)
    if tuple(ids) != steps.sample_ids:
        return "its preprocessing gives other ids than `tokenizer`, which may be another model's"
    if steps.sample_decoded is not None:
        skips = is_on(capabilities.parameters, "skip_special_tokens", default=True)
        # transformers may tidy the spaces around punctuation and special tokens.
        if "".join(tokenizer.decode(ids, skips).split()) != "".join(steps.sample_decoded.split()):
            return "its postprocessing gives other text than `tokenizer`"
    return None


def _word_list(words: list[list[int]]) -> list[int]:
    """TensorRT-LLM's form: a row of all the ids, then a row of where each word ends."""
    ids = [token_id for word in words for token_id in word]
    ends = list(accumulate(map(len, words)))
    return ids + ends + [-1] * (len(ids) - len(ends))


class _TokenDecoder:
    """Reads the core's answers. `ends` maps each end token to what its `Finish` reports."""

    damaged = expects_finish = False

    def __init__(
        self,
        detokenizer: Detokenizer,
        ends: dict[int, int | None],
        prompt_tokens: int,
        echoes: bool,
        keeps_outputs: bool,
    ) -> None:
        self._detokenizer = detokenizer
        self._ends = ends
        self._prompt_tokens = prompt_tokens
        self._echoed = prompt_tokens if echoes else 0
        self._keeps_outputs = keeps_outputs
        self._tokens = 0
        self._answered = self._ended = False

    def decode(self, document: bytes) -> list[Event]:
        outputs = parse(document)
        if "error" in outputs:
            raise triton_failure(200, document)
        if self._ended:
            return []
        try:
            # Triton writes a tensor of one element as a scalar. The best beam comes first.
            ids, length = outputs["output_ids"], outputs.get("sequence_length")
            if type(ids) is list:
                ids = ids[self._echoed : length[0] if type(length) is list else length]
            else:
                ids = [ids] if length != 0 else []
            events = self._read(ids)
        except (*WRONG_SHAPE, OverflowError):
            raise wrong_shape(document) from None
        self._answered = True
        if self._keeps_outputs and not outputs.keys() <= _UNDERSTOOD:
            others = {name: value for name, value in outputs.items() if name not in _UNDERSTOOD}
            events.insert(0, Extra(0, "triton", "top", others))
        return events

    def finish(self) -> list[Event]:
        if not self._answered:
            raise ReplicaError(NO_RESPONSE)
        rest = self._detokenizer.finish()
        return [Text(0, rest)] if rest else []

    def _read(self, ids: list[int]) -> list[Event]:
        text = ""
        ending: list[Event] = []
        for token_id in ids:
            self._tokens += 1
            if token_id in self._ends:
                text += self._detokenizer.finish()
                self._ended, ending = True, [Finish(0, "stop", self._ends[token_id])]
                break
            text += self._detokenizer.feed(integer(token_id))
        usage = Usage(self._prompt_tokens, self._tokens)
        return [Text(0, text), usage, *ending] if text else [usage, *ending]
