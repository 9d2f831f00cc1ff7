// The state of the gateway, which is read every second.

const USAGE_ROWS = 100;
const notice = (style, title, text) => text && styled("div", `card notice ${style}`, html("h2", {}, title), html("pre", {}, text));

function offer(select, choices) {
  const chosen = select.value;
  patch(select, choices.map(([value, label]) => html("option", { value }, label)));
  if (select.value !== chosen && choices.some(([value]) => value === chosen)) select.value = chosen;
}

function usageTable(usage) {
  const total = (row) => row.prompt_tokens + row.completion_tokens;
  const rows = usage.toSorted((a, b) => total(b) - total(a) || b.requests - a.requests);
  const counts = [["Requests", "requests"], ["In", "prompt_tokens"], ["Out", "completion_tokens"], ["Cached", "cached_tokens"]];
  return rows.length && html("table", {},
    html("thead", {}, html("tr", {}, html("th", {}, "Key and model"), counts.map(([title]) => styled("th", "number", title)))),
    html("tbody", {}, rows.slice(0, USAGE_ROWS).map((row) => html("tr", {},
      styled("td", "name", row.key && styled("span", "faint", `${row.key} `), row.model),
      counts.map(([, name]) => html("td", { class: "number", title: whole(row[name]) }, short(row[name])))))),
    rows.length > USAGE_ROWS && html("caption", {}, `And ${whole(rows.length - USAGE_ROWS)} smaller ones, which /metrics has.`));
}

function show({ version, ready, run, workers, in_flight, config, redis, cache, discover, models, totals, usage }) {
  remember(totals, run);
  const alarm = showFleet(models);
  const [style, state] = alarm ? [alarm.style, alarm.state] : ready ? ["good", "Ready"] : ["warn", "Not ready"];
  patch($("version"), version);
  const queued = sum(Object.values(models).map((model) => model.queued));
  patch($("load"), `${counted(workers, "worker")} · ${counted(totals.requests, "request")} · ${whole(in_flight)} in flight`,
    queued && styled("span", "warn", `, ${whole(queued)} of them queued`));
  patch($("state"), styled("span", `dot ${style}`, state));
  patch($("notices"),
    alarm && styled("div", `card notice ${alarm.style}`, html("h2", {}, alarm.title), alarm.lines),
    notice("bad", "The last edit was refused, and the earlier config still serves", config.error),
    notice("warn", "These settings take effect after a restart", config.needs_restart.join(", ")),
    notice("warn", "These servers do not tell their models",
      discover.filter((server) => server.error).map((server) => `${server.url}: ${server.error}`).join("\n")),
    notice("bad", "Redis is down", redis.configured && !redis.up && (redis.last_error ?? "It has not answered yet.")));
  patch($("plots"), PLOTS.map(plot));
  patch($("usage"), usageTable(usage));
  const names = Object.keys(models);
  patch($("config"), facts([
    ["File", config.path ?? "none"],
    ["Loaded", new Date(config.loaded_at * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" })],
    ["Digest", config.digest?.slice(0, 12)],
    ["Edits", config.path && `${whole(config.reloads)} applied, ${whole(config.failures)} refused`],
  ]));
  patch($("cache"), facts([
    ["Store", cache.store === "memory" ? `memory, ${counted(cache.entries, "answer")}, ${size(cache.bytes)}` : "Redis"],
    ["Redis", redis.configured && styled("span", `dot ${redis.up ? "good" : "bad"}`, `${redis.up ? "up" : "down"}, ${counted(redis.errors, "error")}`)],
    ["Results", Object.entries(totals.cache).filter(([, count]) => count).map(([name, count]) => `${short(count)}\u00a0${name}`).join(", ")],
  ]));
  offer($("model"), names.map((name) => [name, name]));
  offer($("clear-model"), [["", "All models"], ...names.map((name) => [name, name])]);
}

let watching = 0;  // Counts the watches, so that an earlier one ends.

async function watch() {
  for (const mine = ++watching; mine === watching; await new Promise((wake) => setTimeout(wake, 1000))) {
    if (document.hidden) {
      leaveGap();
      continue;
    }
    try {
      const status = await read("status");
      await showFailures(status);
      if (mine !== watching) return;
      show(status);
      main.hidden = false;
      $("sign-out").hidden = !key;
      main.classList.remove("stale");
      patch($("problem"));
    } catch (error) {
      if (mine !== watching) return;
      leaveGap();
      // A proxy in front may refuse an odd key's header before the gateway sees it.
      if ([401, 403].includes(error.status) || (key && [400, 431].includes(error.status))) return askForKey(error.message);
      main.classList.add("stale");
      patch($("state"), styled("span", "dot bad", "Unreachable"));
      patch($("problem"), `The gateway's status cannot be read: ${error.message}`);
    }
  }
}

function askForKey(reason, style = key ? "bad" : "faint") {
  watching++;
  key = "";
  sessionStorage.removeItem(base);
  main.hidden = $("sign-out").hidden = true;
  $("unlock").hidden = false;
  for (const id of ["state", "load", "problem"]) patch($(id));
  patch($("refusal"), styled("span", style, reason));
  $("key").focus();
}

document.onvisibilitychange = leaveGap;

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  const given = $("key").value.trim();
  $("unlock").reset();
  // No header can carry these.
  if (/[\0-\x1f\x7f]/.test(given)) return askForKey("The key is not valid: it holds a control character.", "bad");
  sessionStorage.setItem(base, (key = given));
  $("unlock").hidden = true;
  watch();
};

// Loading the page anew also forgets all that the key has shown.
$("sign-out").onclick = () => {
  sessionStorage.removeItem(base);
  location.reload();
};

$("clear").onclick = async () => {
  const model = $("clear-model").value;
  const whose = model || "all models";
  if (!confirm(`Delete the cached answers of ${whose}?`)) return;
  try {
    await call("DELETE", model ? `cache?${new URLSearchParams({ model })}` : "cache");
    patch($("cleared"), styled("span", "good text", `Cleared the cache of ${whose}.`));
  } catch (error) {
    patch($("cleared"), styled("span", "bad text", error.message));
  }
};

watch();
