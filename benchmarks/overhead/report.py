"""The tables and the plot of the README beside this."""

import platform
import re
import statistics
import subprocess
import sysconfig
from operator import truediv
from pathlib import Path

from benchmarks.overhead import scaling
from benchmarks.overhead.comparing import Row
from benchmarks.overhead.load import Measure
from benchmarks.overhead.servers import ALL_CORES, INTERVAL, PEERS, ROOT

Results = dict[Row, list[Measure]]

_TITLES = {
    "request": "CPU for a request",
    "token": "CPU for a streamed token",
    "latency": "Added latency, median",
}


def _figures(results: Results, unit: str) -> dict[Row, list[float]]:
    if unit != "latency":
        return {row: [m.cpu for m in runs] for row, runs in results.items() if row.unit == unit}
    direct = next(runs for row, runs in results.items() if row.server == "backend")
    return {
        row: [m.median_latency - base.median_latency for m, base in zip(runs, direct, strict=True)]
        for row, runs in results.items()
        if row.unit == unit and row.server != "backend"
    }


def table(*rows: tuple[str, ...]) -> str:
    lines = [rows[0], ("---",) * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def comparison(results: Results, against: str | None) -> str:
    """A table for each unit, with ratios to the Rust routers and to the commit `against`."""
    tables = []
    bases = [
        name for name in ("smg", "vllm-router", against) if any(r.server == name for r in results)
    ]
    for unit, title in _TITLES.items():
        figures = _figures(results, unit)
        rows = [(title, "µs", "Range", *(f"× {name}" for name in bases))]
        for row, runs in figures.items():
            median, spread = statistics.median(runs), f"{min(runs):,.0f}–{max(runs):,.0f}"
            ratios = (_ratio(row, name, figures) for name in bases)
            rows.append((row.label, f"{median:,.0f}", spread, *ratios))
        tables += [table(*rows)] if figures else []
    return "\n\n".join(tables)


def _ratio(row: Row, server: str, figures: dict[Row, list[float]]) -> str:
    for base, runs in figures.items():
        if base.server == server and (server in PEERS or base.work == row.work):
            return f"{statistics.median(map(truediv, figures[row], runs)):.2f}"
    return ""


def scale(rounds: int, seconds: int) -> str:
    ready, resident = scaling.start_up()
    memory = [("Start, memory and delay", "")]
    memory.append(("From the command to `/ready`, on one core", f"{ready:.2f} s"))
    memory.append(("Resident then, with no tokenizer", f"{resident / 1e6:.0f} MB"))
    for model, label in (("m", "relayed"), ("triton-tools", "from Triton with stops and tools")):
        each = f"{scaling.open_streams(model) / 1000:.1f} kB each"
        memory.append((f"{scaling.STREAMS:,} open streams, {label}, all correct", each))
    mean, longest = scaling.interval_delay()
    delay = f"{mean * 1e3:.0f} ms on average, at most {longest * 1e3:.0f} ms"
    memory.append((f"Added to a token by `stream_interval: {INTERVAL}`", delay))
    large = [
        ("Large work", "CPU for a tenth", "For all", "Ratio", "Longest wait of another stream")
    ]
    for name, (tenth, whole, wait) in scaling.large_work().items():
        costs = (f"{tenth * 1e3:.1f} ms", f"{whole * 1e3:.1f} ms", f"{whole / tenth:.1f}")
        large.append((name, *costs, f"{wait * 1e3:.0f} ms"))
    workers = [("Workers", "Requests a second", "CPU for a request")]
    for count, (rate, cpu) in scaling.workers(rounds, seconds).items():
        workers.append((str(count), f"{rate:,.0f}", f"{cpu:.0f} µs"))
    return "\n\n".join(table(*rows) for rows in (memory, large, workers))


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    flags = sysconfig.get_config_var("CONFIG_ARGS") or ""
    build = "with" if "--enable-optimizations" in flags else "without"
    return (
        f"{cpu[1] if cpu else platform.machine()}, {len(ALL_CORES)} cores; "
        f"Python {platform.python_version()}, built {build} PGO"
    )


def setting(peers: list[str], rounds: int, seconds: int) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in peers)
    return (
        f"{machine()}; {versions}.\n"
        f"Medians of {rounds} rounds of {seconds} s. Ratios are taken within a round."
    )


def version(name: str) -> str:
    if name == "nginx":
        banner = subprocess.run(["nginx", "-v"], capture_output=True, text=True, check=True).stderr
        return re.search(r"nginx/(\S+)", banner)[1]
    pins = (ROOT / f"requirements/{name}.txt").read_text()
    return re.search(rf"^{name}==(\S+)", pins, re.MULTILINE)[1]


def plot(results: Results, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    panels = {
        unit: {
            row: statistics.median(runs)
            for row, runs in _figures(results, unit).items()
            if row.server in ("gateway", "paced", *PEERS)
        }
        for unit in ("request", "token")
    }
    heights = [len(bars) for bars in panels.values()]
    figure, all_axes = pyplot.subplots(2, figsize=(8, 5), height_ratios=heights, layout="tight")
    for axes, (unit, bars) in zip(all_axes, panels.items(), strict=True):
        rows = sorted(bars, key=bars.get, reverse=True)
        edge = 1.15 * max(value for row, value in bars.items() if row.server != "litellm")
        colours = ["#9ca3af" if row.server in PEERS else "#2563eb" for row in rows]
        lengths = [min(bars[row], edge) for row in rows]
        drawn = axes.barh([row.label.replace("`", "") for row in rows], lengths, color=colours)
        labels = [f"{bars[row]:,.0f}" + " (cut off)" * (bars[row] > edge) for row in rows]
        axes.bar_label(drawn, labels, padding=3)
        axes.set(xlim=(0, edge * 1.35), xticks=[])
        axes.set_title(f"{_TITLES[unit]}, in µs", loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def replace_section(page: Path, name: str, text: str) -> None:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page} has no section between {opening} and {closing}.")
    page.write_text(f"{before}{opening}\n{text}\n{closing}{after}")
