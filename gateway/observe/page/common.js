// Building the page. Strings only ever become text nodes.

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const styled = (tag, style, ...children) => html(tag, { class: style }, ...children);

// Touches only what changed, so that selected text and open menus survive a refresh.
function patch(parent, ...children) {
  const wanted = [...html("div", {}, ...children).childNodes];
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (node.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(node.cloneNode())) patch(old, ...node.childNodes);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const whole = (value) => value.toLocaleString("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const seconds = (value) => (value < 1 ? `${short(value * 1000)} ms` : `${short(value)} s`);
const percent = (value) => `${Math.round(value * 100)}%`;
const size = (bytes) => (bytes < 2 ** 20 ? `${Math.ceil(bytes / 1024)} kB` : `${(bytes / 2 ** 20).toFixed(1)} MB`);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const clock = (moment) => new Date(moment).toLocaleTimeString(undefined, { hourCycle: "h23" });
const when = (moment) =>
  new Date(moment).toDateString() === new Date().toDateString() ? clock(moment) : `${new Date(moment).toLocaleDateString()} ${clock(moment)}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

const facts = (pairs) => pairs.filter(([, value]) => value).flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);

// Talking to the gateway. URLs are relative, so that it may stand behind a path prefix.

const base = location.origin + location.pathname.replace(/\/?$/, "/");
let key = sessionStorage.getItem(base) ?? "";

async function call(method, path, body, signal) {
  const headers = new Headers(body && { "content-type": "application/json" });
  // A header holds bytes, and what is typed may be any text.
  if (key) headers.set("authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  // With "no-store" a browser sends `Cache-Control: no-cache`, and a chat would never be a cache hit.
  const cache = method === "GET" ? "no-store" : "default";
  const response = await fetch(new URL(path, base), { method, headers, signal, cache, body: JSON.stringify(body) });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message ?? `The answer was HTTP ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, headers: response.headers });
}

const read = async (path) => (await call("GET", path, undefined, AbortSignal.timeout(10_000))).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      yield JSON.parse(line.slice(5));
    }
  }
  throw new Error("The stream was cut short.");
}
