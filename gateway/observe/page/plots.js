// Plots. Each point compares the totals of its moment with those of a few seconds before.

const SPAN = 120, SMOOTHING = 5, LONGEST_STEP = 12;
let samples = [];
let unbroken = [];  // The latest of them, with no gap between.

const rate = (name) => (now, then) => (now[name] - then[name]) / (now.time - then.time);
// Times are counted in narrow buckets, of which the nth lies around ratio ** n seconds.
const quantile = (name, share) => (now, then) => {
  const before = new Map(then.answered[name]);
  const counts = now.answered[name].map(([bucket, count]) => [bucket, count - (before.get(bucket) ?? 0)]);
  let rank = share * sum(counts.map(([, count]) => count));
  const found = rank > 0 && counts.find(([, count]) => (rank -= count) <= 0);
  return found ? now.answered.ratio ** found[0] : NaN;
};
function hitShare(now, then) {
  const [hit, coalesced, miss] = ["hit", "coalesced", "miss"].map((name) => now.cache[name] - then.cache[name]);
  return (hit + coalesced) / (hit + coalesced + miss);
}
const spread = (name) => [["median", "blue", quantile(name, 0.5)], ["p95", "teal", quantile(name, 0.95)]];
const PLOTS = [
  { title: "Requests a second", format: short, lines: [["all", "blue", rate("requests")], ["failed", "bad", rate("errors")]] },
  { title: "Tokens a second", format: short, lines: [
    ["out", "blue", rate("generated_tokens")], ["in", "teal", rate("processed_tokens")], ["cached", "warn", rate("cached_tokens")],
  ] },
  { title: "Time to first token", format: seconds, lines: spread("first_token") },
  { title: "Request duration", format: seconds, lines: spread("duration") },
  { title: "Cache hits", format: percent, top: 1, lines: [["of cacheable requests", "blue", hitShare]] },
];

// Nothing is known of the time in which the page did not look, so the lines break there.
function leaveGap() {
  unbroken = [];
}

function remember(totals, run) {
  const time = performance.now() / 1000;
  const now = { ...totals, time, run };
  const last = unbroken.at(-1);
  if (last && (last.run !== run || time - last.time > LONGEST_STEP)) leaveGap();
  const then = unbroken.find((sample) => sample.time >= time - SMOOTHING) ?? unbroken.at(-1);
  const values = PLOTS.map(({ lines }) => lines.map(([, , measure]) => (then ? measure(now, then) : NaN)));
  unbroken = [...unbroken.filter((sample) => sample.time >= time - SMOOTHING), now];
  samples = [...samples.filter((sample) => sample.time >= time - SPAN), { time, values }];
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

function plot({ title, format, lines, top }, index) {
  const series = lines.map((_, line) => samples.map((sample) => sample.values[index][line]));
  top ??= roundUp(Math.max(0, ...series.flat().filter(Number.isFinite)) || 1);
  const end = samples.at(-1).time;
  const span = Math.max(30, Math.ceil((end - samples[0].time) / 10) * 10);
  const paths = series.flatMap((values, line) => {
    if (line && !values.some(Boolean)) return [];  // No red line while nothing fails.
    const runs = [[]];
    values.forEach((value, at) => {
      if (Number.isFinite(value)) runs.at(-1).push([100 - (100 * (end - samples[at].time)) / span, 100 - (100 * value) / top]);
      else runs.push([]);
    });
    const style = lines[line][1];
    return runs.filter((run) => run.length).flatMap((run) => [
      !line && svg("path", { class: `area ${style}`, d: `M${run[0][0]},100L${run.join("L")}V100Z` }),
      svg("path", { class: `line ${style}`, d: `M${run.join("L")}h0` }),
    ]);
  });
  const readings = lines.map(([name, style], line) => {
    const value = series[line].at(-1);
    return styled("span", "faint", styled("b", value || !line ? style : "faint", Number.isFinite(value) ? format(value) : "–"), ` ${name}`);
  });
  return styled("section", "card",
    html("h3", {}, title),
    styled("div", "readings", readings),
    styled("div", "scale", format(top)),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title },
      svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }), paths),
    styled("div", "scale", html("span", {}, `${span} s ago`), html("span", {}, "now")));
}
