// Failed requests, and the look-up of one by its id.

const FAILURES_LISTED = 100;
let failuresShown = null;  // What the list was read at, so that it is read only after a change.
let failureRows = new Map();

function attemptLine({ replica, model, status, error, duration_ms }, index) {
  const where = model ? `${replica} (${model})` : replica;
  return styled("div", "text", `${index + 1}. ${where}, ${status ? `status ${status}` : "no status"}, ${seconds(duration_ms / 1000)}`,
    error && styled("span", "bad", `  ${error}`));
}

function requestRow(entry, open) {
  const status = styled("b", entry.error ? "bad" : "good", String(entry.status));
  return html("details", open ? { class: "request", open: "" } : { class: "request" },
    html("summary", {}, styled("span", "faint", when(entry.time)), status,
      entry.count > 1 && styled("span", "warn", `${whole(entry.count)} times`),
      [entry.model || entry.route, entry.key && `key ${entry.key}`, entry.message].map((text) => text && html("span", {}, text))),
    html("dl", {}, facts([
      ["Id", entry.id],
      ["Request", [entry.route, entry.model, entry.key && `key ${entry.key}`, `cache ${entry.cache}`].filter(Boolean).join(" · ")],
      ["Took", seconds(entry.duration_ms / 1000) + (entry.queued_ms ? `, ${seconds(entry.queued_ms / 1000)} of it queued` : "")],
      ["Error", entry.error && styled("span", "text", `${entry.error}: ${entry.message}`)],
      ["Fallback", entry.fallback],
      ["Dropped", entry.dropped?.join(", ")],
      ["Attempts", entry.attempts.length ? html("div", {}, entry.attempts.map(attemptLine)) : "None: no replica was asked."],
    ])));
}

// Equal failures share a row, which shows the latest of them. An open row does not change.
async function showFailures({ run, totals }) {
  const moment = `${run} ${totals.errors}`;
  if (moment === failuresShown) return;
  const { data } = await read(`requests?failed=true&grouped=true&limit=${FAILURES_LISTED}`);
  const rows = new Map(data.map((entry) => {
    const kind = JSON.stringify([entry.status, entry.route, entry.model, entry.key, entry.backend, entry.message]);
    const [old, row] = [failureRows.get(kind), requestRow(entry)];
    if (old && !old.open) patch(old, ...row.childNodes);
    return [kind, old ?? row];
  }));
  for (const [kind, row] of failureRows) {
    if (!rows.has(kind) && row.open) rows.set(kind, row);
    else if (!rows.has(kind)) row.remove();
  }
  [...rows.values()].forEach((row, index) => {
    const there = $("failures").children[index] ?? null;
    if (there !== row) $("failures").insertBefore(row, there);
  });
  [failuresShown, failureRows] = [moment, rows];
}

$("lookup").onsubmit = async (event) => {
  event.preventDefault();
  const id = $("request-id").value.trim();
  try {
    $("found").replaceChildren(...(id ? [requestRow(await read(`requests/${encodeURIComponent(id)}`), true)] : []));
  } catch (error) {
    $("found").replaceChildren(styled("p", "bad text", error.message));
  }
};
