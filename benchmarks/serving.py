"""`raymt serve` under load: its throughput, its latency, an overload, and a swap of the model.

    python -m benchmarks.serving runs/joint --data data/multi30k

The targets are 70% of a file's sentences a second for 32 clients, with the same text; at most 10 ms
added for one client; an answer or a refusal for every request at ten times the load that the server
can carry, with flat memory; and no failed request in a swap.

The server is a process of its own, and this one is all of its clients. The server and the
Translator that it is compared with both compute on one thread, and take turns. Each turn has
sentences that the server has not seen, so it can reuse no encoder states. Loading is not timed.
"""

import asyncio
import dataclasses
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import torch

import raymt
from benchmarks import report
from raymt.files import file_hash
from raymt.model.parameters import save_tensors
from raymt.storage.model_folder import StoredModel, module_path

CLIENTS = 32
OVERLOAD = 10  # times the rate that the server can carry
PATIENCE = aiohttp.ClientTimeout(total=60)


class Answer(NamedTuple):
    status: int  # 0 if there was no answer
    seconds: float
    text: str | None


@dataclasses.dataclass
class Bench:
    """A running server, a client's session, and the Translator of the same model."""

    process: psutil.Process
    session: aiohttp.ClientSession
    translator: raymt.Translator
    source: str
    target: str
    lines: Iterator[str]

    def take(self, count: int) -> list[str]:
        return list(islice(self.lines, count))

    def translate(self, lines: list[str]) -> list[str]:
        return self.translator.translate(lines, self.source, self.target)

    async def ask(self, line: str) -> Answer:
        fields = {"q": line, "source": self.source, "target": self.target}
        started = time.perf_counter()
        try:
            async with self.session.post("/translate", json=fields) as response:
                status, text = response.status, (await response.json()).get("translatedText")
        except (aiohttp.ClientError, TimeoutError):
            status, text = 0, None
        return Answer(status, time.perf_counter() - started, text)

    async def ask_all(self, lines: Iterator[str]) -> list[tuple[str, Answer]]:
        """Have each client send a line, and the next as soon as it has the answer."""

        async def client() -> list[tuple[str, Answer]]:
            return [(line, await self.ask(line)) for line in lines]

        done = await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return [pair for own in done for pair in own]

    async def metric(self, name: str) -> float:
        async with self.session.get("/metrics") as response:
            found = re.findall(rf"(?m)^raymt_{name}(?:{{.*}})? (\S+)$", await response.text())
        return sum(map(float, found))


@contextmanager
def serving(model: Path, device: str) -> Iterator[tuple[psutil.Process, str]]:
    """Run `raymt serve` on the loopback, and give its process and its URL."""
    command = [sys.executable, "-m", "raymt", "serve", model, "--port", "0", "--device", device]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment.pop("RAYMT_API_KEY", None)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if url := re.search(r"Serving model .* (http://\S+)", line):
                    break
                report.say(line.rstrip())
            else:
                sys.exit("The server did not start.")
            yield psutil.Process(process.pid), url[1]
        finally:
            process.terminate()


def percentile(answers: Sequence[Answer], share: float) -> float | None:
    """Return a percentile of the answers' times, in milliseconds."""
    times = sorted(answer.seconds for answer in answers)
    return round(1000 * times[int(share * (len(times) - 1))], 1) if times else None


async def throughput(bench: Bench, sentences: int, turns: int) -> dict[str, Any]:
    """Compare the clients' sentences a second with one call on all of them, as for a file."""
    rates: dict[str, list[float]] = {"file": [], "server": []}
    same, batches = 0, await bench.metric("batch_sentences_count")
    for _ in range(turns):
        lines, started = bench.take(sentences), time.perf_counter()
        expected = dict(zip(lines, bench.translate(lines), strict=True))
        rates["file"].append(sentences / (time.perf_counter() - started))
        started = time.perf_counter()
        answers = await bench.ask_all(iter(lines))
        rates["server"].append(sentences / (time.perf_counter() - started))
        same += sum(answer.text == expected[line] for line, answer in answers)
    shares = [100 * a / b for a, b in zip(rates["server"], rates["file"], strict=True)]
    batches = await bench.metric("batch_sentences_count") - batches
    return {name: report.spread(own) for name, own in rates.items()} | {
        "percent_of_file": report.spread(shares),
        "percent_same_text": round(100 * same / (turns * sentences), 2),
        "requests_a_batch": round(turns * sentences / batches, 1),
    }


async def latency(bench: Bench, sentences: int) -> dict[str, Any]:
    """Time each sentence alone, in this process and then through the server."""
    local, served = [], []
    for line in bench.take(sentences):
        started = time.perf_counter()
        bench.translate([line])
        local.append(1000 * (time.perf_counter() - started))
        served.append(1000 * (await bench.ask(line)).seconds)
    added = [b - a for a, b in zip(local, served, strict=True)]
    times = {"translator_ms": local, "server_ms": served, "added_ms": added}
    return {name: round(statistics.median(own), 1) for name, own in times.items()}


async def overload(bench: Bench, rate: float, seconds: float) -> dict[str, Any]:
    """Send requests at a fixed rate, whatever comes back, and follow the server's memory."""
    answers: list[Answer] = []
    waiting: set[asyncio.Task[None]] = set()

    async def send(line: str) -> None:
        answers.append(await bench.ask(line))

    sent, memory, started = 0, [], time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for line in bench.take(min(int(elapsed * rate) - sent, 100)):
            waiting.add(task := asyncio.create_task(send(line)))
            task.add_done_callback(waiting.discard)
            sent += 1
        if elapsed >= len(memory) * seconds / 12:
            memory.append(round(bench.process.memory_info().rss / 1e6))
        await asyncio.sleep(0.002)
    await asyncio.gather(*waiting)
    translated, refused = ([a for a in answers if a.status == status] for status in (200, 429))
    return {
        "wanted_a_second": round(rate),
        "sent_a_second": round(sent / seconds),
        "translated_a_second": round(len(translated) / (time.perf_counter() - started)),
        "sent": sent,
        "translated": len(translated),
        "refused": len(refused),
        "failed": sent - len(translated) - len(refused),
        "translated_ms": {
            "median": percentile(translated, 0.5),
            "p99": percentile(translated, 0.99),
        },
        "refused_ms": {"median": percentile(refused, 0.5), "p99": percentile(refused, 0.99)},
        "memory_mb": [*memory, round(bench.process.memory_info().rss / 1e6)],
    }


async def swap(bench: Bench, model: Path, swaps: int) -> dict[str, Any]:
    """Overwrite the served folder with new versions while the clients keep sending."""
    loads, finished = await bench.metric("module_loads_total"), asyncio.Event()

    def lines() -> Iterator[str]:
        while not finished.is_set():
            yield next(bench.lines)

    clients = asyncio.create_task(bench.ask_all(lines()))
    for done in range(swaps):
        await asyncio.to_thread(change_the_decoder, model, (bench.source, bench.target))
        async with asyncio.timeout(PATIENCE.total):
            while await bench.metric("model_swaps_total") <= done:
                await asyncio.sleep(0.2)
        await asyncio.sleep(1)
    finished.set()
    answers = [answer for _, answer in await clients]
    return {
        "swaps": swaps,
        "requests": len(answers),
        "failed": len(answers) - Counter(answer.status for answer in answers)[200],
        "modules_loaded": int(await bench.metric("module_loads_total") - loads),
        "slowest_ms": percentile(answers, 1),
    }


def change_the_decoder(folder: Path, direction: tuple[str, str]) -> None:
    """Make a model a new version of itself, in which one module differs a little."""
    model = StoredModel(folder)
    name = model.architecture.half("decoder", direction).layers[0]
    path = module_path(folder, name)
    save_tensors(path, {key: 1.001 * tensor for key, tensor in model.tensors(name).items()})
    hashes = model.manifest.modules | {name: file_hash(path)}
    dataclasses.replace(model.manifest, modules=hashes).write(folder)


def read_lines(options: Any) -> list[str]:
    """Return the different source sentences of `--data`, if there are enough for every turn."""
    data = options.data / "train.{lang}.gz" if options.data.is_dir() else options.data
    rows = raymt.read_corpus(data, [options.source, options.target])
    lines = list(filter(None, dict.fromkeys(row[options.source] for row in rows)))
    needed = 2 * CLIENTS + options.turns * options.sentences + options.sentences // 4
    if len(lines) < needed:
        sys.exit(f"{data} has {len(lines)} sentences, and {needed} are needed. Lower --sentences.")
    return lines


async def measure(
    options: Any, lines: list[str], model: Path, process: psutil.Process, url: str
) -> dict[str, Any]:
    translator = raymt.Translator(options.model, device=options.device)
    connector = aiohttp.TCPConnector(limit=900)  # within the usual limit on open files
    async with aiohttp.ClientSession(url, connector=connector, timeout=PATIENCE) as session:
        bench = Bench(process, session, translator, options.source, options.target, cycle(lines))
        await throughput(bench, 2 * CLIENTS, 1)  # loads the modules on both sides
        report.say(f"{CLIENTS} clients")
        results = {"throughput": await throughput(bench, options.sentences, options.turns)}
        report.say("One client")
        results["latency"] = await latency(bench, options.sentences // 4)
        report.say("Overload")
        rate = OVERLOAD * results["throughput"]["server"]["median"]
        results["overload"] = await overload(bench, rate, options.seconds)
        report.say("Swaps")
        results["swap"] = await swap(bench, model, options.turns)
    return results


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("model", type=Path, nargs="?", default=Path("runs/joint"))
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("data/multi30k"),
        help="Multi30k's folder, or a corpus such as 'test.{lang}'",
    )
    parser.add_argument("--from", dest="source", default="en")
    parser.add_argument("--to", dest="target", default="de")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sentences", type=int, default=1000, help="in each turn")
    parser.add_argument("--turns", type=int, default=3, help="and swaps")
    parser.add_argument("--seconds", type=float, default=60, help="of overload")
    options = parser.parse_args()
    torch.set_num_threads(1)
    try:
        stored, lines = StoredModel(options.model), read_lines(options)
        stored.legs((options.source, options.target), None)
    except raymt.RaymtError as error:
        sys.exit(f"Error: {error}")
    with tempfile.TemporaryDirectory() as folder:
        model = shutil.copytree(stored.folder, Path(folder, "model"))
        with serving(model, options.device) as (process, url):
            results = asyncio.run(measure(options, lines, model, process, url))
    rates = {"a file": results["throughput"]["file"], "32 clients": results["throughput"]["server"]}
    panel = report.spread_bars("Sentences a second (median and range)", rates)
    report.publish("serving", results, [panel], options.output)


if __name__ == "__main__":
    main()
