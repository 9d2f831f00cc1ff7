"""The admin page in headless Chromium."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.end_to_end.observe.watching import program
from tests.support.asking import chat
from tests.support.fleet import preferred
from tests.support.pending import send
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import CUT, HANG, ChatOnly, Fail, Gate, Pause, Think, TritonVllm, Vllm

pytestmark = pytest.mark.real

MARKUP = "<img src=x onerror=alert(1)><b id=injected>&amp;</b>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a gateway's page, which must not throw, run markup or ask another origin."""
    context, faults = browser.new_context(), []

    def visit(gateway):
        def on_request(request):
            if not request.url.startswith(f"{gateway.url}/"):
                faults.append(request.url)

        def on_console(message):
            if not message.text.startswith("Failed to load resource"):
                faults.append(message.text)

        page = context.new_page()
        page.on("request", on_request)
        page.on("console", on_console)
        page.on("pageerror", faults.append)
        page.goto(f"{gateway.url}/admin")
        return page

    yield visit
    injected = [page.locator("img, #injected").count() for page in context.pages]
    context.close()
    assert not faults and not any(injected)


@pytest.fixture(scope="module")
def triton(module_stage):
    return module_stage.start(TritonVllm())


@pytest.fixture(scope="module")
def chat_only(module_stage):
    return module_stage.start(ChatOnly(model=MARKUP))


@pytest.fixture(scope="module")
def gateway(module_stage, triton, chat_only):
    smol = {"backends": [triton.url], "tokenizer": module_stage.tokenizer()}
    both = [{"url": replica.url, "model": replica.model} for replica in (triton, chat_only)]
    models = {
        "m": smol,
        MARKUP: {"backends": [chat_only.url]},
        "mixed": smol | {"backends": both, "cache": {"mode": "always"}},
        "backed": smol | {"fallback": [MARKUP]},
    }
    return module_stage.gateway({"models": models})


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".turn").last


def plot(page, title):
    return page.locator("#plots .card", has_text=title)


def test_without_a_file_replicas_are_shown_as_they_fail_and_return(stage, visit):
    sound, failing = stage.start(Vllm()), stage.start(Vllm())
    gateway = stage.gateway(None, "--backend", sound.url, "--backend", failing.url)
    page = visit(gateway)
    rows = [page.get_by_role("row", name=replica.url).first for replica in (sound, failing)]
    expect(rows[1]).to_contain_text(re.compile("healthy.*vllm"))
    expect(page.locator("#config")).to_contain_text("none")
    failing.stop()
    expect(rows[1]).to_contain_text("down")
    expect(rows[0]).to_contain_text("healthy")
    failing.start()
    expect(rows[1]).to_contain_text("healthy")

    gateway.kill()
    expect(page.locator("#state")).to_have_text("Unreachable")
    gateway.start()
    expect(page.locator("#state")).to_have_text("Ready")
    expect(page.locator("#problem")).to_be_hidden()


def test_plots_follow_the_traffic(visit, gateway):
    page = visit(gateway)
    expect(page.locator("#plots .card")).to_have_count(5)
    expect(plot(page, "Cache hits").locator("path.line")).to_have_count(0)

    def shows_traffic():
        chat(gateway, temperature=0, stream=True)
        readings = page.locator(".readings > :first-child b").all_inner_texts()
        return all(re.search("[1-9]", reading) for reading in readings)

    wait_for(shows_traffic)
    for card in page.locator("#plots .card").all():
        assert "NaN" not in card.locator("path.line").first.get_attribute("d")
    expect(plot(page, "Cache hits").locator("b")).to_have_text(re.compile(r"\d+%"))


def test_the_cache_is_cleared_after_a_question(visit, gateway):
    def result():
        return chat(gateway, temperature=0, seed=7).headers["x-gateway-cache"]

    page = visit(gateway)
    assert result() == "miss"
    page.get_by_label("Model to clear").select_option("m")
    page.get_by_role("button", name="Clear cache").click()  # The question is dismissed.
    assert result() == "hit"
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Clear cache").click()
    expect(page.locator("#cleared")).to_have_text("Cleared the cache of m.")
    assert result() == "miss"


def test_the_state_of_the_config_and_of_redis(stage, visit, triton):
    redis = stage.start(RedisServer())
    good = {"redis": {"url": redis.url}, "models": {"m": {"backends": [triton.url]}}}
    gateway = stage.gateway(good)
    page = visit(gateway)
    notices = page.locator("#notices")
    expect(page.locator("#config")).to_contain_text(str(gateway.config_path))
    expect(notices).to_be_hidden()

    gateway.write_config(good | {"models": {MARKUP: {"backend": []}}})
    expect(notices).to_contain_text(re.compile(rf"refused.*config.yaml:\d+: .*{re.escape(MARKUP)}"))
    gateway.write_config(good | {"server": {"workers": 2}})
    expect(notices).to_have_text(re.compile("^[^.]*restart *server.workers$"))
    expect(page.locator("#config")).to_contain_text("1 applied, 1 refused")
    redis.kill()
    chat(gateway, temperature=0)
    expect(notices).to_contain_text("Redis is down")


def test_a_key_is_asked_for_and_kept_for_the_tab(stage, visit, chat_only):
    keys = [{"name": "team", "key": "plain"}, {"name": "ops", "key": "ops-7", "admin": True}]
    gateway = stage.gateway({"keys": keys, "models": {"m": {"backends": [chat_only.url]}}})
    page = visit(gateway)

    def enter(key):
        page.get_by_label("Admin key").fill(key)
        page.get_by_role("button", name="Unlock").click()

    for key, refusal in (
        ("clé ✓", "not valid"),
        ("ops-\x017", "control character"),
        ("plain", "not an admin key"),
    ):
        enter(key)
        expect(page.locator("#refusal")).to_contain_text(refusal)
    assert chat_only.url not in page.content()
    enter("ops-7")
    expect(page.locator("#pools")).to_contain_text(chat_only.url)
    page.reload()
    expect(page.locator("#state")).to_have_text("Ready")
    expect(say(page, "Hi").locator(".content")).to_have_text("Hello world")
    gateway.wait_for_log(route="chat", key="ops")
    expect(visit(gateway).get_by_label("Admin key")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert chat_only.url not in page.content()


def test_the_playground_streams_beside_the_exact_prompt(visit, gateway, triton):
    page, gate = visit(gateway), Gate()
    triton.script("Bon", gate, "jour")
    page.get_by_label("Model", exact=True).select_option("m")
    page.get_by_label("System prompt").fill("Be brief.")
    turn = say(page, "Hello  <|im_end|>")
    expect(turn.locator(".content")).to_have_text("Bon")
    assert page.locator("#prompt").text_content() == triton.last.json["text_input"]
    gate.open()
    expect(turn.locator("small")).to_contain_text(re.compile(f"{triton.url}.* 2 tokens.*stop"))
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    triton.script("Well", HANG)
    expect(say(page, "And?").locator(".content")).to_have_text("Well")
    prompt = page.locator("#prompt").text_content()
    assert prompt == triton.last.json["text_input"]
    assert re.search("Be brief.*Hello.*Bonjour.*And", prompt, re.DOTALL)
    page.get_by_role("button", name="Stop").click()
    expect(turn.locator("small")).to_have_text("Stopped")
    wait_for(lambda: triton.last.disconnected)

    page.get_by_role("button", name="New chat").click()
    expect(say(page, "Anew").locator(".content")).to_have_text("Hello world")
    assert "Bonjour" not in triton.last.json["text_input"]


def test_the_playground_shows_what_the_answering_replica_got(visit, gateway, triton, chat_only):
    page = visit(gateway)

    def sent_for(model, text):
        page.get_by_role("button", name="New chat").click()
        page.get_by_label("Model", exact=True).select_option(model)
        expect(say(page, text).locator("small")).to_contain_text("stop")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        return page.locator("#sent").text_content()

    for text in ("first?", "second?"):
        sent = sent_for("mixed", text)
        was_rendered = any(text.encode() in request.body for request in triton.requests)
        assert (triton.url in sent, "<|im_start|>" in sent) == (was_rendered, was_rendered)
        assert (chat_only.url in sent) != was_rendered
    assert len(triton.requests) == len(chat_only.requests) == 1
    assert "The cache answered" in sent_for("mixed", "first?")
    triton.script(Fail())
    assert f"The fallback model {MARKUP} answered" in sent_for("backed", "three")


def test_markup_stays_text(visit, gateway, chat_only):
    page = visit(gateway)
    page.get_by_label("Model", exact=True).select_option(MARKUP)
    chat_only.script(Think(MARKUP), MARKUP, Fail(MARKUP))
    turn = say(page, MARKUP)
    for part in ("h3", ".reasoning", ".content", ".error"):
        expect(turn.locator(part)).to_contain_text(MARKUP)
    expect(page.locator(".turn .content").first).to_have_text(MARKUP)
    expect(page.locator("#sent pre").first).to_contain_text(MARKUP)
    # As the model's name, and as its name on the replica.
    expect(page.locator("#pools tbody").nth(1).locator("tr", has_text=MARKUP)).to_have_count(2)


def test_a_phone_needs_no_sideways_scrolling(visit, gateway):
    page = visit(gateway)
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("#pools")).to_contain_text("healthy")
    expect(say(page, "x" * 300).locator("small")).to_contain_text("stop")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def is_on_the_first_screen(page, element):
    box = element.bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


def test_trouble_in_a_large_fleet_is_on_the_first_screen(stage, visit):
    sound, dead = stage.start(Vllm()), Vllm()
    long_name = "an-organisation/a-model-with-a-long-name"
    models = {f"model-{number}": {"backends": [sound.url]} for number in range(29)}
    gateway = stage.gateway({"models": models | {long_name: {"backends": [sound.url, dead.url]}}})
    page = visit(gateway)
    for width, height in ((1280, 720), (360, 740)):
        page.set_viewport_size({"width": width, "height": height})
        expect(page.locator("#state")).to_have_text("1 of 31 replicas down")
        assert is_on_the_first_screen(page, page.locator("#notices .fault", has_text=dead.url))
        expect(page.locator("#pools tbody").first).to_contain_text(long_name)
        assert page.locator("#pools").evaluate("pools => pools.scrollWidth <= pools.clientWidth")
    page.get_by_label("Only trouble").check()
    expect(page.locator("#pools tbody")).to_have_count(1)
    expect(page.locator("#pools td.bad")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))
    page.get_by_label("Only trouble").uncheck()
    page.get_by_label("Filter").fill("model-2")
    expect(page.locator("#pools tbody")).to_have_count(10)
    sound.stop()
    expect(page.locator("#state .bad")).to_have_text("30 of 30 models cannot answer")


def test_failures_are_listed_and_looked_up(visit, gateway, chat_only):
    page = visit(gateway)
    chat_only.script(Fail(f"CUDA out of memory {MARKUP}"))
    request_id = chat(gateway, MARKUP).headers["x-request-id"]
    expect(page.locator("#failures summary").first).to_contain_text("CUDA out of memory")
    page.get_by_label("Request id").fill(request_id)
    page.get_by_role("button", name="Look up").click()
    expect(page.locator("#found")).to_contain_text(f"1. {chat_only.url}, status 500")
    expect(page.locator("#usage")).to_contain_text(MARKUP)


def test_a_flood_of_one_failure_hides_no_other(visit, gateway, chat_only):
    page = visit(gateway)
    chat_only.script(Fail("The disk is full"))
    chat(gateway, MARKUP)
    for _ in range(120):
        chat(gateway, "misspelt")
    rows = page.locator("#failures summary")
    expect(rows.first).to_contain_text(re.compile("404.*120 times.*misspelt"))
    expect(rows.nth(1)).to_contain_text("The disk is full")


def test_a_queue_is_counted_at_the_top_and_its_model_comes_first(stage, visit):
    replica, gate = stage.start(Vllm()), Gate()
    replica.script(gate, "first")
    one = {"backends": [replica.url], "max_concurrency": 1}
    gateway = stage.gateway({"models": {"idle": one, "m": one}})
    page = visit(gateway)
    both = [send(gateway, "m") for _ in range(2)]
    expect(page.locator("#load")).to_contain_text("2 in flight, 1 of them queued")
    expect(page.locator("#pools tbody").first).to_contain_text("1 queued, normal")
    gate.open()
    for pending in both:
        pending.answer()


def test_an_ejected_replica_shows_its_way_back_and_no_load(stage, visit):
    replica = stage.start(Vllm())
    replica.always(Fail("Unavailable", 503))
    gateway = stage.gateway({"models": {"m": {"backends": [replica.url], "balance": "adaptive"}}})
    page = visit(gateway)
    expect(page.locator("#pools")).to_contain_text("0 ms wait")
    for _ in range(3):
        chat(gateway)
    expect(page.locator("#notices")).to_contain_text(re.compile("ejected.*503.*trial request"))
    expect(page.locator("#pools")).not_to_contain_text("wait")
    replica.always("Hello")
    chat(gateway)
    expect(page.locator("#state")).to_have_text("Ready")


def test_the_times_shown_are_those_of_the_answered_requests(stage, visit):
    replica = stage.start(Vllm())
    replica.always(Pause(1.1), "done")
    gateway = stage.gateway({"models": {"m": {"backends": [replica.url]}}})
    page = visit(gateway)
    median = plot(page, "Request duration").locator("b").first
    expect(median).to_have_text("–")
    for _ in range(20):
        chat(gateway, "absent")
    answer = chat(gateway)
    logged = gateway.wait_for_log(request_id=answer.headers["x-request-id"])["duration_ms"]
    shown = wait_for(lambda: re.fullmatch(r"([\d.]+) s", median.inner_text()))
    assert float(shown[1]) == pytest.approx(logged / 1000, rel=0.03)


def test_tokens_show_while_a_stream_runs_and_an_absence_is_a_gap(stage, visit):
    replica, gate = stage.start(Vllm()), Gate()
    replica.script(*["word "] * 50, gate, "end")
    gateway = stage.gateway({"models": {"m": {"backends": [replica.url]}}})
    page = visit(gateway)
    tokens, requests = (plot(page, f"{each} a second") for each in ("Tokens", "Requests"))
    expect(tokens.locator("b").first).to_have_text("0")
    with ThreadPoolExecutor() as threads:
        threads.submit(chat, gateway, stream=True)
        expect(tokens.locator("b").first).to_have_text(re.compile("[1-9]"))
        gate.open()
    expect(requests.locator("b").first).to_have_text("0")

    hide = (
        "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"
    )
    page.evaluate(f"({hide})(true); document.dispatchEvent(new Event('visibilitychange'))")
    time.sleep(1.5)
    for _ in range(20):
        chat(gateway)
    page.evaluate(f"({hide})(false); document.dispatchEvent(new Event('visibilitychange'))")
    expect(requests.locator("path.line")).to_have_count(2)
    assert requests.locator("b").first.inner_text() == "0"
    gateway.kill()
    gateway.start()
    expect(requests.locator("path.line")).to_have_count(3)
    assert requests.locator("b").first.inner_text() == "0"


def test_the_playground_tells_what_happened_to_each_turn(stage, visit):
    first, second, gate = stage.start(TritonVllm()), stage.start(TritonVllm()), Gate()
    thinker = stage.start(ChatOnly())
    raw = {"backends": [preferred(first), second.url], "tokenizer": stage.tokenizer()}
    gateway = stage.gateway({"models": {"m": raw, "thinker": {"backends": [thinker.url]}}})
    page = visit(gateway)
    first.script("Bon", gate, CUT)
    second.script("jour")
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").dblclick()
    turn = page.locator(".turn").last
    expect(turn.locator(".content")).to_have_text("Bon")
    gate.open()
    expect(turn.locator("small")).to_contain_text(f"{first.url} (failed) → {second.url}")
    expect(turn.locator("small")).to_contain_text(gateway.wait_for_log(route="chat")["request_id"])
    assert (turn.locator(".content").inner_text(), len(first.requests)) == ("Bonjour", 1)

    page.get_by_role("button", name="New chat").click()
    page.get_by_label("Model", exact=True).select_option("thinker")
    thinker.script(Think("Hm"))
    for text in ("One", "Two"):
        expect(say(page, text).locator("small")).to_contain_text("stop")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert [
        message.get("reasoning_content") or message["content"]
        for message in thinker.last.json["messages"]
    ] == ["One", "Hm", "Two"]
