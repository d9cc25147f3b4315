"""Speed over a slow network, beside data-parallel training of the same model.

Two workers run in separate network namespaces, joined by a veth pair whose rate `tc`'s token bucket
filter limits in each direction. The systems and the data are those of benchmarks.scaling. Traffic
is what the link carried, in both directions, with its headers.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import ranks, report, scaling
from benchmarks.link import INTERFACE, Link, new_link

_RANK = "import sys; from benchmarks.network import run_rank; run_rank(*sys.argv[1:])"


def run_rank(rank: str, folder: str) -> None:
    """Run one worker inside its namespace. Its arguments and result are files in `folder`."""
    arguments = pickle.loads(Path(folder, "call").read_bytes())
    store = f"file://{folder}/store"
    result = ranks.join(int(rank), 2, "cpu", "gloo", store, scaling.measure, arguments)
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(result))


def measure(link: Link, *arguments: Any) -> dict[str, Any]:
    """Return the first rank's result of `scaling.measure`, with a rank on each side of the link."""
    settings = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps(arguments))
        commands = ([*link.inside(n), sys.executable, "-c", _RANK, str(n), folder] for n in (0, 1))
        processes = [subprocess.Popen(command, env=settings) for command in commands]
        try:
            if any(process.wait() for process in processes):
                sys.exit("A worker failed. Its message is above.")
        finally:
            for process in processes:
                process.kill()
        return dict(pickle.loads(Path(folder, "result-0").read_bytes()))


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--rates", type=int, nargs="+", default=[1000, 100], help="in Mbit/s")
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--batch-tokens", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="in a turn")
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch, new_link() as link:
        for label, directions in scaling.DIRECTIONS.items():
            train = {"batch_tokens": options.batch_tokens, "directions": directions}
            plan = scaling.plan_of(options.data, Path(scratch, "run"), options.preset, train)
            for rate in options.rates:
                link.limit(rate)
                name = f"{label}, {rate} Mbit/s"
                results[name] = measure(link, plan, options.turns, options.steps, True)
                report.say(f"{name}: {results[name]}")
    speeds = {
        f"{label}: {system}": speed
        for label, row in results.items()
        for system, speed in row["speed"].items()
    }
    panel = report.spread_bars("Target tokens a second, on two workers", speeds)
    report.publish(f"network-{options.preset}", results, [panel], options.output)


if __name__ == "__main__":
    main()
