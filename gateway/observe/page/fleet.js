// The models and their replicas.

const FAULTS_LISTED = 8;
let fleet = [];  // Pairs of a name and a model.

// A replica with weight 0 is out of service on purpose.
const serving = (model) => model.replicas.filter((replica) => replica.weight);
const isDown = (replica) => replica.weight && !replica.healthy && replica.state !== "starting";
const isDead = (model) =>
  Boolean(model.error) || (serving(model).length ? serving(model).every(isDown) : model.replicas.length > 0 || model.queued > 0);
const trouble = (model) => (isDead(model) ? 2 : model.replicas.some(isDown) ? 1 : 0);
const totalOf = (name) => (model) => sum(model.replicas.map((replica) => replica[name]));
const descending = (measure) => ([, a], [, b]) => measure(b) - measure(a);
const ORDERS = {
  trouble: (a, b) => descending(trouble)(a, b) || descending((model) => model.queued)(a, b),
  name: ([a], [b]) => a.localeCompare(b, undefined, { numeric: true }),
  busy: descending((model) => model.queued + totalOf("in_flight")(model)),
  failures: descending(totalOf("failures")),
};

function loadOf({ load, healthy }) {
  if (!load || !healthy) return "–";
  const title = [
    `${whole(load.requests)} requests from all gateways, ${whole(load.pending)} of them before their first token`,
    `${whole(load.bypassing)} requests from elsewhere`,
    `${load.speed} times as fast as the average`,
  ].join("\n");
  return html("span", { title, class: load.saturated ? "warn" : "" }, `${seconds(load.wait_seconds)} wait, ${load.speed}×`, load.saturated && ", full");
}

const COLUMNS = [
  ["Replica", "name", (replica) => [styled("span", "spare", replica.name.match(/^http:\/\//)?.[0]), replica.name.replace(/^http:\/\//, "")]],
  ["State", "", (replica) => html("span", {
    class: `dot ${isDown(replica) ? "bad" : replica.weight && replica.healthy ? "good" : "warn"}`,
    title: `Since ${when(replica.since * 1000)}`,
  }, replica.state)],
  ["Engine", "spare", (replica) => html("span", { title: replica.apis.join(", ") }, replica.engine ?? "–")],
  ["Serves", "name faint minor", (replica) => html("span", { title: replica.adapters.join("\n") },
    replica.model ?? "–", replica.adapters.length && ` + ${counted(replica.adapters.length, "adapter")}`)],
  ["Weight", "number minor", (replica) => String(replica.weight)],
  ["Load", "number minor", loadOf],
  ["In flight", "number spare", (replica) => whole(replica.in_flight)],
  ["Requests", "number", (replica) => whole(replica.requests)],
  ["Failures", "number", (replica) => styled("span", replica.failures ? "bad" : "faint", whole(replica.failures))],
];
const remark = (style, text) => text && html("tr", {}, html("td", { colspan: COLUMNS.length, class: `text ${style}` }, text));
const dated = ({ time, error, count }) => `${when(time * 1000)}  ${error}${count > 1 ? ` (${whole(count)} times)` : ""}`;

// Probes cannot clear an ejection, so without traffic the state may be out of date.
const wayBack = (replica) => (replica.state === "ejected" ? " It returns once it answers a trial request." : "");

// A replica that is down shows all of its recent errors; one that is well, only the last.
function errorsOf(replica) {
  if (!replica.healthy) return remark("bad", replica.errors.map(dated).join("\n") + wayBack(replica));
  return remark("faint", replica.errors.length && `Last error, ${dated(replica.errors[0])}`);
}

function pool(name, model, replicas) {
  const tags = [
    model.balance.replaceAll("_", " "),
    model.context_length && `context ${whole(model.context_length)}`,
    model.template && "template",
    model.tool_format && `tools: ${model.tool_format}`,
    model.reasoning_format && `reasoning: ${model.reasoning_format}`,
  ];
  const queues = Object.entries(model.queued_by_priority).filter(([, count]) => count);
  return html("tbody", {},
    html("tr", {}, html("th", { colspan: COLUMNS.length, scope: "rowgroup" }, styled("span", isDead(model) ? "bad" : "", name), " ",
      tags.map((tag) => tag && [styled("span", "tag", tag), " "]).flat(),
      queues.map(([priority, count]) => styled("span", "tag", styled("span", "warn", `${whole(count)} queued, ${priority}`))))),
    remark("bad", model.error),
    remark("faint", !model.replicas.length && "It has no replicas."),
    replicas.flatMap((replica) => [
      html("tr", {}, COLUMNS.map(([, style, cell]) => styled("td", style, cell(replica)))),
      errorsOf(replica),
    ]));
}

function showPools() {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  const matches = (...texts) => words.every((word) => texts.join(" ").toLowerCase().includes(word));
  const onlyTrouble = $("only-trouble").checked;
  const pools = fleet.toSorted(ORDERS[$("order").value]).map(([name, model]) => {
    const replicas = model.replicas.filter((replica) => matches(name, replica.name, replica.state, replica.engine) && (!onlyTrouble || isDown(replica)));
    return (replicas.length || (matches(name) && (!onlyTrouble || isDead(model)))) && pool(name, model, replicas);
  }).filter(Boolean);
  const head = html("thead", {}, html("tr", {}, COLUMNS.map(([title, style]) => styled("th", style, title))));
  patch($("pools"), pools.length ? html("table", {}, head, pools) : fleet.length ? "Nothing matches." : "There is no model.");
}

function faultOf(model) {
  const [first, ...others] = model.replicas.filter(isDown);
  if (model.error || !first) return model.error ?? "has no replica in service.";
  const more = others.length ? ` and ${whole(others.length)} more` : "";
  return `${first.name}${more}: ${first.state} since ${when(first.since * 1000)}. ${first.last_error ?? ""}${wayBack(first)}`;
}

// Returns the alarm, if anything is down.
function showFleet(models) {
  fleet = Object.entries(models);
  showPools();
  const replicas = sum(fleet.map(([, model]) => serving(model).length));
  patch($("census"), `${whole(replicas)}, of ${counted(fleet.length, "model")}`);
  const troubled = fleet.filter(([, model]) => trouble(model)).sort(ORDERS.trouble);
  if (!troubled.length) return null;
  const dead = troubled.filter(([, model]) => isDead(model)).length;
  const down = `${whole(sum(troubled.map(([, model]) => model.replicas.filter(isDown).length)))} of ${counted(replicas, "replica")} down`;
  const lines = troubled.slice(0, FAULTS_LISTED).map(([name, model]) =>
    styled("p", "fault", html("b", {}, name), ` ${faultOf(model)}`));
  if (troubled.length > FAULTS_LISTED) lines.push(styled("p", "fault", `And ${whole(troubled.length - FAULTS_LISTED)} more, which "Only trouble" lists.`));
  const unserved = `${whole(dead)} of ${counted(fleet.length, "model")} cannot answer`;
  return dead ? { style: "bad", state: unserved, title: `${unserved}, and ${down}`, lines } : { style: "warn", state: down, title: down, lines };
}

for (const id of ["filter", "order", "only-trouble"]) $(id).oninput = showPools;
