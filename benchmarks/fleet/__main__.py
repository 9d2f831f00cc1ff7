import argparse
import resource
import statistics
import sys
from pathlib import Path

import uvloop

from benchmarks.fleet import cost, workload
from benchmarks.fleet.replay import PEERS, Result, Scenario, replay
from benchmarks.overhead import report

HERE = Path(__file__).parent
FLEETS = {
    "Even": Scenario(),
    "Uneven": Scenario(replicas=10, instances=3, slow=2, bypass=8),
}
ROUTERS = ("adaptive", "prefix", "round_robin", *PEERS)
PARTS = ("placement", "batch", "cost")

parser = argparse.ArgumentParser(
    "scripts/bench fleet", description="Measures what the choice of replica does to users' waits."
)
parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--trace", type=Path, help="in Mooncake's format; default: a synthetic load")
parser.add_argument("--minutes", type=float, default=4, help="simulated, for each run")
parser.add_argument("--speed", type=float, default=15, help="simulated seconds to a real one")
parser.add_argument("--routers", nargs="+", choices=(*ROUTERS, "least_busy"), default=ROUTERS)
parser.add_argument("--peer-flags", metavar="'FLAGS'", help="one more setting to try on the peers")
parser.add_argument("--write", action="store_true", help="update the README here, and its plot")
options = parser.parse_args()
if options.peer_flags:
    for settings in PEERS.values():
        settings.append(options.peer_flags)

most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
seconds = 60 * options.minutes
if options.trace:
    requests = workload.read_trace(options.trace, seconds)
else:
    requests = workload.synthetic(seconds)


def run(router: str, scenario: Scenario, load: list[workload.Request], span: float) -> Result:
    print(f"Running {router} on {scenario}", file=sys.stderr)
    return uvloop.run(replay(router, scenario, load, span, options.speed))


def run_at_its_best(router: str, scenario: Scenario) -> Result:
    runs = [
        run(f"{router} {flags}", scenario, requests, seconds) for flags in PEERS.get(router, [""])
    ]
    return min(runs, key=lambda each: (each.lost, each.first_token))


def publish(name: str, text: str) -> None:
    print(text, end="\n\n", flush=True)
    if options.write:
        report.replace_section(HERE / "README.md", name, text)


def placement() -> None:
    results = {
        fleet: {router: run_at_its_best(router, scenario) for router in options.routers}
        for fleet, scenario in FLEETS.items()
    }
    rows = [
        ("Fleet", "Router", "First token", "× best peer", "p99", "Whole answer", "Cached", "Lost")
    ]
    for fleet, runs in results.items():
        best = min((runs[peer].first_token for peer in PEERS if peer in runs), default=None)
        for router, each in runs.items():
            ratio = f"{each.first_token / best:.2f}" if best else ""
            times = (f"{each.first_token:.2f}", ratio, f"{each.p99:.1f}", f"{each.answer:.1f}")
            name = router if router in PEERS else f"`{router}`"
            rows.append((fleet, name, *times, f"{each.cached:.0%}", str(each.lost)))
    source = f"the trace `{options.trace.name}`" if options.trace else "the synthetic load"
    peers = [f"{p} {report.version(p)}" for p in PEERS if p in options.routers]
    setting = (
        f"{len(requests):,} requests of {source}, in {options.minutes:g} minutes. One run each."
    )
    setting += (
        f"\nThe peers are {' and '.join(peers)}, each at the best of its settings tried."
        if peers
        else ""
    )
    publish("placement", f"{setting}\n\n{report.table(*rows)}")
    if options.write:
        plot(results, HERE / "fleet.svg")


def plot(results: dict[str, dict[str, Result]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = pyplot.subplots(1, len(results), figsize=(8, 2), layout="tight")
    for axes, (fleet, runs) in zip(panels, results.items(), strict=True):
        routers = sorted(runs, key=lambda router: -runs[router].first_token)
        colours = ["#2563eb" if router == "adaptive" else "#9ca3af" for router in routers]
        bars = axes.barh(routers, [runs[router].first_token for router in routers], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(xticks=[], xmargin=0.15)
        axes.set_title(f"{fleet} fleet: mean first token, in simulated s", loc="left", size=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def batch() -> None:
    chat, job = workload.thin(requests, 0.2), Scenario(replicas=4, batch=1000)
    unranked = Scenario(replicas=4, batch=1000, batch_priority="normal")
    cases = {
        "Chat alone": ("adaptive", Scenario(replicas=4), chat, seconds),
        "Both, the batch at `priority: low`": ("adaptive", job, chat, seconds),
        "Both, at one priority": ("adaptive", unranked, chat, seconds),
        "Both, under `round_robin`": ("round_robin", unranked, chat, seconds),
        "The batch alone, at `priority: low`": ("adaptive", job, [], seconds / 2),
        "The batch alone, under `round_robin`": ("round_robin", unranked, [], seconds / 2),
    }
    rows = [
        ("Four replicas", "Chat's first token", "Whole answer", "Lost", "Batch requests a second")
    ]
    for name, case in cases.items():
        each = run(*case)
        times = (f"{each.first_token:.2f}", f"{each.answer:.1f}") if each.answers else ("", "")
        lost = str(each.lost) if case[2] else ""
        rows.append((name, *times, lost, f"{each.batch_rate:.2f}" if case[1].batch else ""))
    publish("batch", report.table(*rows))


def costs() -> None:
    runs = cost.measure_costs(rounds=7)
    rows = [("CPU for a request of 1 kB", f"{cost.SMALL} replicas", f"{cost.LARGE:,}", "Ratio")]
    for policy in cost.POLICIES:
        small, large = runs[policy, cost.SMALL], runs[policy, cost.LARGE]
        medians = (f"{statistics.median(each):.0f} µs" for each in (small, large))
        rows.append((f"`{policy}`", *medians, f"{cost.ratio(large, small):.2f}"))
    ratio = cost.ratio(runs["adaptive", cost.SMALL], runs["beside adaptive", cost.SMALL])
    pairs = zip(runs["adaptive", "long"], runs["round_robin", "long"], strict=True)
    extra = statistics.median(adaptive - plain for adaptive, plain in pairs)
    summary = (
        f"`adaptive` takes {ratio:.2f} times the CPU of `round_robin` for 1 kB, and "
        f"{extra / 1000:.2f} ms more for 100 kB.\n{report.machine()}."
    )
    publish("cost", f"{report.table(*rows)}\n\n{summary}")


for part in options.part:
    {"placement": placement, "batch": batch, "cost": costs}[part]()
