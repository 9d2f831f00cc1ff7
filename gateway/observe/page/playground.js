// The playground.

let conversation = [];
let running = null;

function chatRequest(question) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
  return {
    model: $("model").value,
    messages: [...system, ...conversation, question],
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  };
}

const section = (title, ...content) => html("div", {}, html("h3", {}, title), ...content);

// Replicas of one pool may differ, so the answer's headers tell which of the requests was sent.
function describe({ prompt, requests, dropped, cache_key }, headers) {
  const [backend, cache, fallback] = ["backend", "cache", "fallback"].map((name) => headers?.get(`x-gateway-${name}`));
  if (fallback) return styled("p", "warn", `The fallback model ${decodeURIComponent(fallback)} answered. Choose it to see its prompt.`);
  const sent = backend && requests.find((request) => request.replica === decodeURIComponent(backend));
  const own = sent && (sent.body.text_input ?? sent.body.prompt);
  const text = sent?.api === "chat" ? null : typeof own === "string" ? own : prompt;
  return [
    ["hit", "coalesced"].includes(cache) && styled("p", "faint", "The cache answered, so this was not sent again."),
    section("Prompt", text === null ? "The replica gets the messages, and applies its own template." : html("pre", { id: "prompt" }, text)),
    section(sent || requests.length === 1 ? "Request" : "Requests, of which a replica gets one",
      (sent ? [sent] : requests).map((request) => html("details", text === null ? { open: "" } : {},
        html("summary", {}, `${request.method} ${request.url}`),
        html("pre", {}, JSON.stringify(request.body, null, 2))))),
    dropped.length && section("Dropped", styled("pre", "warn", dropped.join(", "))),
    section("Cache key", cache_key ? html("pre", {}, cache_key) : "None: this answer is not cached."),
  ];
}

async function explain(body, answer, signal) {
  $("sent").replaceChildren();
  try {
    const explanation = await (await call("POST", "explain", body, signal)).json();
    patch($("sent"), describe(explanation));
    const response = await answer.catch(() => null);
    if (response) patch($("sent"), describe(explanation, response.headers));
  } catch (error) {
    if (!signal.aborted) patch($("sent"), styled("p", "bad text", error.message));
  }
}

function addTurn(speaker, text) {
  const parts = {
    reasoning: styled("div", "reasoning text"),
    content: styled("div", "content text", text),
    error: styled("div", "error bad text"),
    summary: html("small", {}),
  };
  $("chat").append(styled("div", "turn", html("h3", {}, speaker), Object.values(parts)));
  $("chat").scrollTop = $("chat").scrollHeight;
  return parts;
}

// Follows the end of the chat, unless the reader has scrolled away from it.
function write(part, text) {
  if (!text) return;
  const chat = $("chat");
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 24;
  part.append(text);
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

async function streamAnswer(response, turn, started) {
  let firstToken, usage, finish;
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, finish_reason } = chunk.choices?.[0] ?? {};
    firstToken ??= (performance.now() - started) / 1000;
    write(turn.reasoning, delta?.reasoning_content ?? delta?.reasoning);
    write(turn.content, delta?.content);
    usage = chunk.usage ?? usage;
    finish = finish_reason ?? finish;
  }
  return [
    `cache ${response.headers.get("x-gateway-cache")}`,
    firstToken && `first token in ${seconds(firstToken)}`,
    usage && `${whole(usage.prompt_tokens)} + ${whole(usage.completion_tokens)} tokens`,
    finish,
  ];
}

// The headers name only the replica that began the answer. Another may have gone on with it.
async function replicasOf(headers) {
  const entry = await read(`requests/${headers.get("x-request-id")}`).catch(() => null);
  return entry ? entry.attempts.map(({ replica, error }) => (error ? `${replica} (failed)` : replica)).join(" → ")
    : headers.get("x-gateway-backend");
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

$("playground").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  const { signal } = running;
  const history = conversation;  // "New chat" may replace it meanwhile.
  const question = { role: "user", content: $("message").value };
  const body = chatRequest(question);
  $("message").value = "";
  const asked = addTurn("You", question.content);
  const turn = addTurn(body.model);
  const started = performance.now();
  const response = call("POST", "../v1/chat/completions", body, signal);
  const explained = explain(body, response, signal);
  let outcome = [];
  try {
    outcome = await streamAnswer(await response, turn, started);
  } catch (error) {
    if (!signal.aborted) write(turn.error, error.message);
  }
  const [content, reasoning] = [turn.content.textContent, turn.reasoning.textContent];
  if (content || reasoning || outcome.length) {
    history.push(question, { role: "assistant", content, reasoning_content: reasoning || undefined });
  } else {
    write(asked.summary, "It got no answer, and is left out of the conversation.");
    if (history === conversation) $("message").value ||= question.content;
  }
  const headers = await response.then((answer) => answer.headers, (error) => error.headers);
  if (signal.aborted) outcome = ["Stopped"];
  else if (headers) outcome = [await replicasOf(headers), ...outcome, `request ${headers.get("x-request-id")}`];
  write(turn.summary, outcome.filter(Boolean).join(" · "));
  await explained;
  setRunning(null);
};

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("playground").requestSubmit();
};
// Send and Stop take turns in one place, so the second click of a double click is ignored.
$("send").onclick = (event) => event.detail < 2;
$("stop").onclick = (event) => event.detail < 2 && running.abort();
$("new-chat").onclick = () => {
  running?.abort();
  conversation = [];
  $("chat").replaceChildren();
  $("sent").replaceChildren();
};
