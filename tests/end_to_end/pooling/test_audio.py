"""Audio requests, relayed by the model's name."""

import asyncio

import httpx
import openai
import pytest

from tests.end_to_end.observe.watching import scrape
from tests.support.process import wait_for
from tests.support.replicas import CUT, HANG, Fail, Gate, Raw, Response, TritonVllm, Vllm

# It holds what could be taken for a boundary and a field.
RECORDING = b'RIFF\x00\xff\r\n--edg\r\nContent-Disposition: form-data; name="model"\r\n\r\nx\r\n'
FILE = b'; name="file"; filename="a.wav"\r\nContent-Type: audio/wav', RECORDING
FORM = {"content-type": 'multipart/form-data; boundary="edge"'}
DELTA = b'data: {"type":"transcript.text.delta","delta":"Hel"}\n\n'
USAGE = {"type": "tokens", "input_tokens": 30, "output_tokens": 2, "total_tokens": 32}


class Audio(Vllm):
    """Plays its script: each `Raw` is the next piece of a streamed answer."""

    def __init__(self, model, **settings):
        super().__init__(model, **settings)
        self.route("POST", "/v1/audio/(?:transcriptions|translations)", self._transcribe)
        self.route("POST", "/v1/audio/speech", self._speak)

    async def _transcribe(self, request):
        await self.obey(request)
        return request.end() if request.head_sent else {"text": "Hello", "usage": USAGE}

    async def _speak(self, request):
        request.begin(content_type="audio/mpeg")
        await self.obey(request)
        request.end()


@pytest.fixture(scope="module")
def whisper(module_stage):
    return module_stage.start(Audio("org/whisper", adapters=["accent"]))


@pytest.fixture(scope="module")
def spare(module_stage):
    return module_stage.start(Audio("other"))


@pytest.fixture(scope="module")
def gateway(module_stage, transport, whisper, spare):
    alone = {"backends": [whisper.url]}
    models = {
        **dict.fromkeys(("ears", "cut", "cut-events"), alone),
        "tuned": alone
        | {"defaults": {"language": "de", "temperature": 0}, "drop_params": ["hotwords"]},
        "forced": alone | {"defaults": {"language": "de"}, "drop_params": ["language"]},
        "pair": {"backends": [{"url": r.url, "model": r.model} for r in (whisper, spare)]},
        "backed": alone | {"fallback": ["spare"]},
        "spare": {"backends": [spare.url]},
        "strict": alone | {"timeouts": {"idle": "1s", "first_token": "1s"}},
        "text": {"backends": [module_stage.start(Vllm()).url]},
        "triton": {"backends": [module_stage.start(TritonVllm()).url]},
    }
    config = {"transport": transport, "cache": {"mode": "always"}, "models": models}
    return module_stage.gateway(config | {"aliases": {"split": {"ears": 1, "spare": 1}}})


def form(*parts):
    """Each part is a name and a value, or the rest of its headers and a value."""
    heads = (h if isinstance(h, bytes) else b'; name="%b"' % h.encode() for h, _ in parts)
    pieces = (
        b"--edge\r\nContent-Disposition: form-data%b\r\n\r\n%b\r\n" % (head, value)
        for head, (_, value) in zip(heads, parts, strict=True)
    )
    return b"".join(pieces) + b"--edge--\r\n"


def send(gateway, body, headers=FORM):
    return gateway.http.post("/v1/audio/transcriptions", content=body, headers=headers)


def transcribe(gateway, model, **options):
    return gateway.openai.audio.transcriptions.create(
        model=model, file=("a.wav", RECORDING), **options
    )


def speaking(gateway, model):
    return gateway.http.stream("POST", "/v1/audio/speech", json={"model": model, "input": "Hi"})


def test_transcribing_and_translating(gateway, whisper):
    assert transcribe(gateway, "ears").text == "Hello"
    body = form(("model", b"ears"), FILE)
    assert gateway.http.post("/audio/translations", content=body, headers=FORM).status_code == 200
    assert whisper.last.path == "/v1/audio/translations"
    gateway.wait_for_log(route="transcriptions", prompt_tokens=30, completion_tokens=2)


@pytest.mark.parametrize(("asked", "sent"), [(b"ears", b"org/whisper"), (b"accent", b"accent")])
def test_only_the_model_field_changes_and_nothing_is_cached(gateway, whisper, asked, sent):
    rest = ("include[]", b"a"), ("include[]", b"b"), ("prompt", b"")
    for _ in range(2):
        response = send(gateway, form(FILE, ("model", asked), *rest))
        assert (response.status_code, response.headers["x-gateway-cache"]) == (200, "bypass")
    assert [request.body for request in whisper.requests] == [
        form(FILE, ("model", sent), *rest)
    ] * 2
    assert whisper.last.headers["content-type"] == FORM["content-type"]


def test_defaults_and_drop_params_apply_to_a_form(gateway, whisper):
    response = send(
        gateway, form(("model", b"tuned"), ("hotwords", b"x"), ("language", b"fr"), FILE)
    )
    assert response.headers["x-gateway-dropped"] == "hotwords"
    fields = ("model", b"org/whisper"), ("language", b"fr"), FILE, ("temperature", b"0")
    assert whisper.last.body == form(*fields)


def test_a_default_takes_the_place_of_a_dropped_field(gateway, whisper):
    send(gateway, form(("model", b"forced"), ("language", b"fr"), FILE))
    assert whisper.last.body == form(("model", b"org/whisper"), FILE, ("language", b"de"))


def test_a_split_shares_out_recordings(gateway):
    answers = [send(gateway, form(("model", b"split"), FILE)) for _ in range(40)]
    assert len({answer.headers["x-gateway-backend"] for answer in answers}) == 2


def test_a_transcript_keeps_its_format(gateway, whisper):
    whisper.script(Response(200, b"WEBVTT\n\nHello", "text/vtt"))
    response = send(gateway, form(("model", b"ears"), FILE))
    assert (response.headers["content-type"], response.text) == ("text/vtt", "WEBVTT\n\nHello")


def test_a_streamed_transcript_arrives_as_it_is_made(gateway, whisper):
    done = b'data: {"type":"done","usage":{"input_tokens":7,"output_tokens":1}}\n\n'
    whisper.script(Raw(DELTA + done[:30]), gate := Gate(), Raw(done[30:]))
    events = iter(transcribe(gateway, "ears", stream=True))
    assert next(events).delta == "Hel"
    gate.open()
    assert [event.type for event in events] == ["done"]
    gateway.wait_for_log(route="transcriptions", stream=True, prompt_tokens=7)


def test_a_transcript_that_breaks_off_ends_in_an_error_event(gateway, whisper):
    whisper.script(Raw(DELTA + DELTA[:20]), gate := Gate(), CUT)
    events = iter(transcribe(gateway, "cut-events", stream=True))
    assert next(events).delta == "Hel"
    gate.open()
    with pytest.raises(openai.APIError) as caught:
        next(events)
    assert caught.value.code == "replica_failed"


def test_speech_is_relayed(gateway, whisper):
    whisper.script(Raw(b"ID3\x00"), Raw(b"\xff\xfb"))
    answer = gateway.openai.audio.speech.create(model="ears", input="Hi", voice="ann", speed=2)
    assert (answer.content, answer.response.headers["content-type"]) == (
        b"ID3\x00\xff\xfb",
        "audio/mpeg",
    )
    assert whisper.last.json == {"model": "org/whisper", "input": "Hi", "voice": "ann", "speed": 2}


@pytest.mark.parametrize(("model", "ending"), [("cut", CUT), ("strict", HANG)])
def test_speech_that_breaks_off_does_not_pass_for_whole(gateway, whisper, model, ending):
    whisper.script(Raw(b"ID3"), gate := Gate(), ending)
    with speaking(gateway, model) as response:
        pieces = response.iter_bytes()
        assert next(pieces) == b"ID3"
        gate.open()
        with pytest.raises(httpx.TransportError):
            next(pieces)


def test_a_stream_that_never_begins_times_out(gateway, whisper):
    whisper.script(HANG)
    with pytest.raises(openai.InternalServerError, match=r"timeouts\.first_token"):
        transcribe(gateway, "strict", stream=True)


def test_a_client_that_leaves_frees_the_replica(gateway, whisper):
    whisper.script(Raw(b"ID3"), HANG)
    with speaking(gateway, "ears") as response:
        assert next(response.iter_bytes()) == b"ID3"
    wait_for(lambda: whisper.disconnects)


def test_a_slow_client_holds_the_replica_back_without_a_timeout(stage):
    pieces, piece, held_back = 128, bytes(2**20), []

    async def speak(request):
        request.begin(content_type="audio/pcm")
        for _ in range(pieces):
            writing = asyncio.ensure_future(request.write(piece))
            if (await asyncio.wait([writing], timeout=1.5))[1]:
                held_back.append(True)
            await writing
        request.end()

    voice = stage.start(Vllm())
    voice.route("POST", "/v1/audio/speech", speak)
    model = {"backends": [voice.url], "timeouts": {"idle": "1s"}}
    with speaking(stage.gateway({"models": {"voice": model}}), "voice") as response:
        wait_for(lambda: held_back)
        assert sum(map(len, response.iter_bytes())) == pieces * len(piece)


def test_another_replica_takes_over_under_its_own_name(gateway, whisper, spare):
    whisper.always(Fail("out of memory", 500))
    for _ in range(2):
        assert send(gateway, form(("model", b"pair"), FILE)).json()["text"] == "Hello"
    assert len(whisper.requests) == 1
    assert spare.last.body == form(("model", b"other"), FILE)


def test_a_fallback_model_is_named_and_counted(gateway, whisper):
    before = scrape(gateway)("fallbacks_total", model="backed")
    whisper.always(Fail("out of memory", 500))
    response = send(gateway, form(("model", b"backed"), FILE))
    assert (response.status_code, response.headers["x-gateway-fallback"]) == (200, "spare")
    assert scrape(gateway)("fallbacks_total", model="backed") == before + 1


def test_a_failed_fallback_leaves_the_own_replicas_error_and_name(gateway, whisper, spare):
    whisper.script(Fail("out of memory", 500))
    spare.script(Fail("Invalid audio file", 400))
    response = send(gateway, form(("model", b"backed"), FILE))
    assert (response.status_code, len(spare.requests)) == (502, 1)
    assert response.headers["x-gateway-backend"] == whisper.url


def test_the_replicas_refusal_reaches_the_client(gateway, whisper, spare):
    whisper.script(Fail("Invalid audio file", 400))
    with pytest.raises(openai.BadRequestError, match="Invalid audio file"):
        transcribe(gateway, "backed")
    assert spare.requests == []


@pytest.mark.parametrize("model", ["text", "triton"])
def test_a_model_without_audio_says_so(gateway, model):
    with pytest.raises(openai.BadRequestError, match="not serve"):
        transcribe(gateway, model)


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (form(FILE), FORM, "'model' is required"),
        (form(("model", b"ears"), ("model", b"spare")), FORM, "more than once"),
        (form(("model", b"ears"), FILE)[:-12], FORM, "closing boundary"),
        (form(("model", b"ears"), FILE).replace(b"\r\n", b"\n"), FORM, "CRLF"),
        (form(("model", b"ears"), (b"", b"x")), FORM, "with a name"),
        (form(("model", b"ears"), *[("a", b"")] * 1000), FORM, "more than 1000 parts"),
        (b"no form", FORM, "lacks the boundary"),
        (form(("model", b"ears")), {"content-type": "multipart/form-data"}, "names no boundary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused(gateway, whisper, body, headers, cause):
    response = send(gateway, body, headers)
    assert (response.status_code, whisper.requests) == (400, [])
    assert cause in response.json()["error"]["message"]


def test_audio_counts_against_a_keys_tokens(stage, whisper):
    keys = [{"name": name, "key": name, "tokens_per_minute": 20} for name in ("hears", "speaks")]
    gateway = stage.gateway({"keys": keys, "models": {"ears": {"backends": [whisper.url]}}})
    heard = [send(gateway, form(FILE), FORM | {"x-api-key": "hears"}) for _ in range(2)]
    speech = {"json": {"input": "word " * 20}, "headers": {"x-api-key": "speaks"}}
    spoken = [gateway.http.post("/audio/speech", **speech) for _ in range(2)]
    assert [response.status_code for response in heard + spoken] == [200, 429, 200, 429]
