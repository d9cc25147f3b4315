"""Run a toolkit's own training command one update at a time: stepper.py NAME PIPE [argument ...]

This runs in the toolkit's environment. After each update it writes a line of JSON to the file
descriptor PIPE, and waits for a byte on standard input. An update's time runs from then to the
end of the next one, so it includes reading the batch and logging.

`stepper.py eole-sweep` is the child process of eole_speed.py; see `sweep_eole`.
"""

import bisect
import fcntl
import itertools
import json
import math
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

STATUS = Path("/proc/self/status")
GPU_HEADROOM_BYTES = 6 << 30  # for the processes that start or compile during a measurement
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2

Batch = dict[str, Any]


def pace(owner: Any, method: str, tokens_of: Callable[..., int], pipe: int) -> None:
    """Patch the method that makes one update, so that it reports its time and then waits.

    `tokens_of` counts the target pieces and end markers in the method's arguments.
    """
    original, released = getattr(owner, method), time.perf_counter()
    turns = os.dup(0)

    def paced(*arguments: Any, **options: Any) -> Any:
        nonlocal released
        result = original(*arguments, **options)
        facts = {
            "seconds": time.perf_counter() - released,
            "tokens": int(tokens_of(*arguments, **options)),
            "memory": 1024 * int(re.findall(r"VmHWM:\s+(\d+)", STATUS.read_text())[0]),
        }
        os.write(pipe, f"{json.dumps(facts)}\n".encode())
        if not os.read(turns, 1):
            os._exit(0)
        released = time.perf_counter()
        return result

    setattr(owner, method, paced)


# Each of these patches one toolkit, and returns the module whose `main` is its training command.
def raymt(pipe: int) -> str:
    if not os.environ.get("MALLOC_TRIM_THRESHOLD_"):
        import_module("raymt.model.device").keep_freed_memory = lambda: None
    step = import_module("raymt.training.step").Step
    pace(step, "run", lambda step, *_: step.inputs.task_tokens.total(), pipe)
    return "raymt.cli.main"


def eole(pipe: int) -> str:
    remove_eole_inner_dropout()

    def tokens(trainer: Any, batches: Any, *_: Any, **__: Any) -> int:
        return sum(b["tgt"][:, 1:].ne(trainer.train_loss.padding_idx).sum() for b in batches)

    pace(import_module("eole.trainer").Trainer, "_process_accumulated_batches", tokens, pipe)
    return "eole.bin.main"


def sockeye(pipe: int) -> str:
    trainer = import_module("sockeye.training").EarlyStoppingTrainer
    pace(trainer, "_step", lambda _, batch: batch.labels["target_label"].ne(0).sum(), pipe)
    return "sockeye.train"


def mammoth(pipe: int) -> str:
    # Its settings reach only the dropout inside blocks, so raymt's sites are added here.
    layers, rate = import_module("x_transformers.x_transformers"), float(os.environ["DROPOUT"])
    add, build = layers.Residual.forward, layers.TransformerWrapper.__init__
    layers.Residual.forward = lambda self, x, rest: add(self, torch.dropout(x, rate, True), rest)
    layers.TransformerWrapper.__init__ = lambda *a, **k: build(*a, **k, emb_dropout=rate)

    # It trains in a child process, which only a fork gives these changes.
    torch.multiprocessing.get_context = lambda _: multiprocessing.get_context("fork")

    # Its batches come as an iterator, so they are counted as they are used.
    trainer, counted = import_module("mammoth.trainer").Trainer, [0]
    accumulate = trainer._gradient_accumulation

    def counting(self: Any, batches: Any, *arguments: Any) -> Any:
        batches = list(batches)
        counted[:] = [batch.tgt.mask[1:].sum() for batch, _, _ in batches]
        return accumulate(self, batches, *arguments)

    trainer._gradient_accumulation = counting
    pace(trainer, "_gradient_accumulation", lambda *_: sum(counted), pipe)
    return "mammoth.bin.train"


def remove_eole_inner_dropout() -> None:
    """Remove the dropout inside the feed-forward layer, which raymt lacks and eole always has."""
    layer = import_module("eole.modules.transformer_mlp").MLP
    build = layer.__init__

    def build_without_dropout(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        self.dropout_1 = torch.nn.Identity()

    layer.__init__ = build_without_dropout


class DeviceLock:
    """A file lock that gives one process the device and its free memory.

    It is shared from construction to the first `release`, so that every model is allocated before
    a measurement starts. It is released during torch.compile, so compilations run in parallel.
    """

    def __init__(self, path: str, is_cuda: bool) -> None:
        self._descriptor, self._is_cuda = os.open(path, os.O_CREAT | os.O_RDWR), is_cuda
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        self._is_compiling, self.compilation_count = False, 0
        callbacks = import_module("torch._dynamo.callback")
        callbacks.on_compile_start(self._start_compilation)
        callbacks.on_compile_end(self._end_compilation)

    def acquire(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        if self._is_cuda:
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            limit = torch.cuda.memory_reserved() + max(0, free_bytes - GPU_HEADROOM_BYTES)
            torch.cuda.set_per_process_memory_fraction(limit / total_bytes)

    def release(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _start_compilation(self, event: Any) -> None:
        self.compilation_count += 1
        # A deferred compilation of the backward pass keeps the lock, as activations are allocated.
        self._is_compiling = event.callback_trigger.name == "DYNAMO"
        if self._is_compiling:
            self.release()

    def _end_compilation(self, _: Any) -> None:
        if self._is_compiling:
            self.acquire()


class EoleTimer:
    """Times eole's training loop on batches that its data loader has built in advance."""

    def __init__(self, trainer: Any, train: Callable[..., Any], loader: Any) -> None:
        self._trainer, self._train, self._loader = trainer, train, loader
        self._device, loader.device = loader.device, torch.device("cpu")
        self._is_cuda = self._device.type == "cuda"
        self._bucket = next(loader._bucketing())[0]
        self._bucket.sort(key=loader.sort_key)
        loader._bucketing = lambda: [(self._bucket, 0)]
        trainer.model_saver = None

    def build_batches(self, batch_tokens: int) -> tuple[int, list[Batch]]:
        """Return the `batch_size` that averages `batch_tokens` target tokens, and its batches."""
        loader, examples = self._loader, [(example, 0) for example in self._bucket]
        token_count = sum(len(example["tgt"]["tgt_ids"]) - 1 for example in self._bucket)
        expected_count = max(1, round(token_count / batch_tokens))

        def is_large_enough(batch_size: int) -> bool:
            batches = loader.batch_iter(examples, batch_size, "tokens", loader.batch_size_multiple)
            return sum(1 for _ in batches) <= expected_count

        sizes = range(batch_tokens, 8 * batch_tokens, max(1, batch_tokens // 64))
        index = bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=is_large_enough)
        loader.batch_size = sizes[index]
        batches = sorted((batch for batch, _ in loader), key=lambda batch: batch["src"].size(1))
        for batch in batches if self._is_cuda else ():
            batch.update({k: v.pin_memory() for k, v in batch.items() if torch.is_tensor(v)})
        # In this low-discrepancy order, every prefix has the corpus's mix of sentence lengths.
        order = sorted(
            range(len(batches)), key=lambda i: (i - len(batches) // 2) * GOLDEN_RATIO % 1
        )
        return loader.batch_size, [batches[i] for i in order]

    def run_updates(
        self, batches: list[Batch], accum_count: int, is_done: Callable[[int, float], bool]
    ) -> dict[str, Any]:
        """Train from the first batch until is_done(update_count, seconds), and return the speed."""
        trainer, stream = self._trainer, itertools.cycle(batches)
        update_count = padded_count = 0

        def generate_batches() -> Iterator[tuple[Batch, int]]:
            nonlocal update_count, padded_count
            while not update_count or not is_done(update_count, time.perf_counter() - start_time):
                for batch in itertools.islice(stream, accum_count):
                    padded_count += batch["tgt"].numel() - len(batch["tgt"])
                    yield dict(batch), 0
                update_count += 1
                if trainer.optim.training_step != first_step + update_count:
                    raise MemoryError("eole ran out of device memory and skipped the update")

        trainer.accum_count_scheduler.current_value = accum_count
        first_step = trainer.optim.training_step
        to_device = import_module("eole.inputters.dynamic_iterator").OnDeviceDatasetIter
        synchronize = torch.cuda.synchronize if self._is_cuda else torch.cpu.synchronize
        synchronize()
        start_time = time.perf_counter()
        statistics = self._train(trainer, to_device(generate_batches(), self._device), 0)
        synchronize()
        seconds = time.perf_counter() - start_time
        return {
            "tokens_per_second": round(statistics.n_tokens / seconds),
            "window_seconds": round(seconds, 2),
            "update_count": update_count,
            "measured_update_tokens": round(statistics.n_tokens / update_count),
            "padding_share": round(1 - statistics.n_tokens / padded_count, 3),
            "loss": round(statistics.loss / statistics.n_tokens, 3),
        }

    def measure_speed(
        self, batches: list[Batch], accum_count: int, seconds: float, lock: DeviceLock
    ) -> dict[str, Any]:
        """Warm up for `seconds` without a compilation, and then time the same updates again."""
        try:
            while True:
                compilation_count = lock.compilation_count
                warmup = self.run_updates(batches, accum_count, lambda _, t: t >= seconds)
                if lock.compilation_count == compilation_count:
                    break
            return self.run_updates(batches, accum_count, lambda n, _: n == warmup["update_count"])
        except (MemoryError, torch.OutOfMemoryError) as error:
            return {"failure": str(error)[:200]}
        finally:
            self._trainer.optim.zero_grad()


def sweep_eole() -> None:
    """Train with eole.json, and append the speed of each shape in sweep.json to results.jsonl.

    A shape is [batch_tokens, accum_count]. After the sweep, each line of standard input is the
    index of a shape to measure again for `window_seconds`.
    """
    sweep, settings = (json.loads(Path(name).read_text()) for name in ("sweep.json", "eole.json"))
    lock = DeviceLock(sweep["lock_path"], is_cuda=bool(settings["training"]["gpu_ranks"]))
    trainer_module = import_module("eole.trainer")
    train = trainer_module.Trainer.train

    def run_sweep(trainer: Any, loader: Any, *_: Any, **__: Any) -> None:
        timer = EoleTimer(trainer, train, loader)
        inputs = [timer.build_batches(batch_tokens) for batch_tokens, _ in sweep["shapes"]]
        # An eager update on 8 sentences loads the kernels and allocates the optimiser's state.
        batch = inputs[0][1][0]
        small_batch = {
            k: v[:8] if isinstance(v, torch.Tensor | list) else v for k, v in batch.items()
        }
        with torch.compiler.set_stance("force_eager"):
            timer.run_updates([small_batch], 1, lambda *_: True)
        trainer.optim.zero_grad()
        lock.release()

        def measure_shapes(indices: range | list[int], seconds: float) -> None:
            for index in indices:
                (batch_size, batches), accum_count = inputs[index], sweep["shapes"][index][1]
                result = timer.measure_speed(batches, accum_count, seconds, lock)
                result |= {"batch_size": batch_size, "compilation_count": lock.compilation_count}
                with open("results.jsonl", "a") as file:
                    file.write(f"{json.dumps([index, result])}\n")
            lock.release()

        if not settings["training"]["torch_compile"]:  # else it is acquired after the compilation
            lock.acquire()
        measure_shapes(range(len(inputs)), sweep["screening_seconds"])
        for line in sys.stdin:
            lock.acquire()
            measure_shapes([int(line)], sweep["window_seconds"])

    remove_eole_inner_dropout()
    trainer_module.Trainer.train = run_sweep
    trainer_module.clear_gpu_cache = lambda: None  # it would undo the allocator's warm-up
    # These avoid recompilations. torch would otherwise guard on equal source and target lengths,
    # and on the batch size from which it fuses the reductions of a norm's backward pass.
    import_module("torch.fx.experimental._config").use_duck_shape = False
    import_module("torch._inductor.config").triton.mix_order_reduction_non_strict_mode = True
    config = import_module("eole.config.run").TrainConfig(**settings)
    import_module("eole.train_single").main(config, 0 if config.training.gpu_ranks else -1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "eole-sweep":
        sweep_eole()
        sys.exit()
    name, pipe = sys.argv.pop(1), int(sys.argv.pop(1))
    hooks = {"raymt": raymt, "eole": eole, "sockeye": sockeye, "mammoth": mammoth}
    import_module(hooks[name](pipe)).main()
