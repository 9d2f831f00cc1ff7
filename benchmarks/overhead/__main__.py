import argparse
import os
import resource
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.overhead import report
from benchmarks.overhead.comparing import compare
from benchmarks.overhead.servers import ALL_CORES, LOAD_CORE, PEERS, TOKENIZER

HERE = Path(__file__).parent

parser = argparse.ArgumentParser("scripts/bench", description="Measures what the gateway costs.")
parser.add_argument("--part", choices=("comparison", "scale"), help="default: both")
parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
parser.add_argument(
    "--only", default="", metavar="TEXT", help="the peers, and the rows that hold TEXT"
)
parser.add_argument("--against", metavar="COMMIT", help="measure that commit of the gateway too")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--seconds", type=int, default=2, help="for each measurement")
parser.add_argument(
    "--write", action="store_true", help="update the README beside this, and its plot"
)
options = parser.parse_args()
if len(ALL_CORES) < 2:
    parser.error("two cores are needed: one for the proxy, and one for the load")

os.sched_setaffinity(0, {LOAD_CORE})
most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
snapshot_download(TOKENIZER, allow_patterns=["*config.json", "tokenizer.json", "special_*.json"])


def publish(name: str, text: str) -> None:
    print(text, end="\n\n")
    if options.write:
        report.replace_section(HERE / "README.md", name, text)


if options.part != "scale":
    results = compare(options.peers, options.rounds, options.seconds, options.only, options.against)
    setting = report.setting(options.peers, options.rounds, options.seconds)
    publish("comparison", f"{setting}\n\n{report.comparison(results, options.against)}")
    if options.write:
        report.plot(results, HERE / "overhead.svg")
if options.part != "comparison":
    publish("scale", report.scale(options.rounds, options.seconds))
