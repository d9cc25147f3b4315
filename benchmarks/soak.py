"""Kill a run at random moments, and check that it ends on the weights of one that was left alone.

Each kill is a SIGKILL of a worker or of the driver, and every third comes during a save. A killed
worker is left to the run's own restart. After a killed driver the command is repeated, on one,
two or three workers. The corpus is generated.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import report, synthetic
from raymt.files import PARTIAL
from raymt.storage.events import EventLog
from raymt.storage.model_folder import StoredModel
from raymt.storage.run_folder import RunFolder

_PATIENCE = 300  # seconds


class Soak:
    """A training run in another process, with the means to kill and restart it."""

    def __init__(self, folder: Path, kills: int, seed: int) -> None:
        self.folder, self.run = folder, folder / "killed"
        self._chooser, self._starts = random.Random(seed), 0
        codes = synthetic.codes(4)
        data = {
            name: [synthetic.write_corpus(folder / f"{name}.{{lang}}", codes, lines, 300, lines)]
            for name, lines in (("train", 2000), ("valid", 4))
        }
        train = {
            "steps": 30 + 12 * kills,
            "batch_tokens": 150,
            "checkpoint_every": 3,
            "patience": 0,
        }
        tree = {
            "languages": codes,
            "data": data,
            "model": {"encoder_layers": 1, "decoder_layers": 1, "recipe": "papers"},
            "train": train | {"validate_every": 24, "valid_directions": 2},
            "decode": {"beam": 1},
            "cluster": {"threads": 1, "replicas": "never", "device": "cpu", "restarts": kills},
            "tracking": {"enabled": False},
        }
        (folder / "config.yaml").write_text(json.dumps(tree))
        self.driver = self.start(self.run, 2)

    def start(self, run: Path, workers: int) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "raymt", "train", str(self.folder / "config.yaml")]
        with (self.folder / "messages").open("a") as log:
            changes = [f"output={run}", f"cluster.workers={workers}"]
            return subprocess.Popen([*command, *changes], stdout=log, stderr=log)

    def kill(self, during_save: bool) -> dict[str, Any]:
        """Kill the driver or a worker at a random moment, and return what was killed and when."""
        workers = self._await(self._new_workers)
        stale = set(self._partial_checkpoints())  # an earlier kill's
        saves = len(self._events("saved")) + self._chooser.randint(0, 3)
        self._await(lambda: len(self._events("saved")) >= saves)
        time.sleep(self._chooser.uniform(0, 0.5))
        if during_save:
            self._await(lambda: set(self._partial_checkpoints()) - stale)
        alone = workers == [self.driver.pid]
        victim = "driver" if alone or self._chooser.random() < 0.4 else "worker"
        if victim == "worker":
            psutil.Process(self._chooser.choice(workers)).kill()
        else:
            orphans = list(map(psutil.Process, workers))
            self.driver.kill()
            for process in workers if during_save and not alone else ():  # or they would finish it
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(process).kill()
            self.driver.wait()
            self._await(lambda: not any(map(_is_alive, orphans)), running=False)
        interrupted = bool(set(self._partial_checkpoints()) - stale)
        if victim == "driver":
            self.driver = self.start(self.run, self._chooser.choice([1, 2, 3]))
        saved = [event["step"] for event in self._events("saved")]
        facts = {"victim": victim, "workers": len(workers), "during_save": interrupted}
        return facts | {"last_saved": saved[-1] if saved else 0}

    def finish(self, driver: "subprocess.Popen[bytes]", run: Path) -> dict[str, str]:
        """Wait for a run to end, and return the hash of each of its model's modules."""
        if driver.wait():
            raise SystemExit((self.folder / "messages").read_text()[-2000:])
        return StoredModel(run).manifest.modules

    def _partial_checkpoints(self) -> list[Path]:
        with suppress(OSError):  # a folder may be renamed under the search
            return [
                path
                for path in RunFolder(self.run).checkpoints.glob(f"{PARTIAL}*")
                if path.is_dir()
            ]
        return []

    def _events(self, name: str) -> list[dict[str, Any]]:
        return [event for event in EventLog(self.run).read()[0] if event["event"] == name]

    def _new_workers(self) -> list[int]:
        """Return the workers' process ids, if the run has started again since the last call."""
        starts = self._events("started")[self._starts :]
        self._starts += len(starts)
        return [share["process"] for share in starts[-1]["workers"]] if starts else []

    def _await(self, condition: Callable[[], Any], running: bool = True) -> Any:
        """Poll until `condition` returns something true. If `running`, the driver must not end."""
        deadline = time.monotonic() + _PATIENCE
        while not (result := condition()):
            if time.monotonic() > deadline or (running and self.driver.poll() is not None):
                messages = (self.folder / "messages").read_text()[-2000:]
                raise SystemExit(f"The run hung or ended early:\n{messages}")
            time.sleep(0.02)
        return result


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    kills = []
    with tempfile.TemporaryDirectory() as scratch:
        soak = Soak(Path(scratch), options.kills, options.seed)
        try:
            for number in range(options.kills):
                kills.append(soak.kill(during_save=number % 3 == 2))
                report.say(f"Kill {number + 1}: {kills[-1]}")
            killed = soak.finish(soak.driver, soak.run)
        finally:
            soak.driver.kill()
        whole = soak.finish(soak.start(soak.folder / "whole", 1), soak.folder / "whole")
    counts = Counter(kill["victim"] for kill in kills)
    counts["during a save"] = sum(kill["during_save"] for kill in kills)
    result = {"same_weights": killed == whole, "counts": counts, "kills": kills}
    labels = [f"{number}: {kill['victim']}" for number, kill in enumerate(kills, 1)]
    steps = {"": [kill["last_saved"] for kill in kills]}
    report.publish("soak", result, [report.Bars("Last saved step", labels, steps)], options.output)
    sys.exit(killed != whole)


if __name__ == "__main__":
    main()
