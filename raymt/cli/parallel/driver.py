"""Read the input in chunks, have Ray actors translate them, and write the results in order."""

import dataclasses
import logging
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from raymt.api.translator import Translator
from raymt.cli.line_options import LineOptions
from raymt.cli.parallel.pinning import PinnedModel, pin
from raymt.cli.parallel.worker import Chunk, Translated, Worker
from raymt.cli.resuming import resumable
from raymt.cli.streams import opened_input, read_line_groups, replaced_file, writing
from raymt.cluster.ray_startup import cluster_address, connected_ray, ray_is_running
from raymt.environment import JOB_COPY
from raymt.errors import RaymtError
from raymt.files import value_hash
from raymt.inference.language_resolution import resolve_model_language
from raymt.inference.text.glossary import read_glossary
from raymt.messages import with_progress
from raymt.model.device import cores, usable_gpus

log = logging.getLogger(__name__)

_MOST_WORKERS = 4096


@dataclass(frozen=True)
class Workers:
    """How many workers to start, on which kind of device, and the seconds to wait for room."""

    count: int
    device: str
    wait: float

    def __post_init__(self) -> None:
        if not 1 <= self.count <= _MOST_WORKERS:
            raise RaymtError(f"--workers must be from 1 to {_MOST_WORKERS}, not {self.count}.")
        if not self.wait >= 0:
            raise RaymtError(f"--wait must be 0 seconds or more, not {self.wait:g}.")
        if self.device not in ("auto", "cpu", "cuda"):
            raise RaymtError(
                f"With --workers, --device must be auto, cpu or cuda, not '{self.device}'. Ray "
                "gives each worker a GPU, and CUDA_VISIBLE_DEVICES limits its choice."
            )


def translate_on_workers(
    name: str,
    options: LineOptions,
    files: tuple[Path | None, Path | None],
    encoding: str,
    workers: Workers,
) -> int:
    """Translate the input into the output, and return the number of lines that needed repair.

    The chunks are the groups that one process would translate, so the batches are the same too.
    """
    model, stored = pin(name)
    options = _checked(options, Translator(stored.folder, device="cpu"))
    translated = partial(_translated, model, options, workers)
    with opened_input(*files) as (reader, input_name):
        groups = read_line_groups(reader, input_name, encoding)
        if (path := replaced_file(files[1])) is None:
            repaired = 0
            with writing(files[1]) as writer, closing(translated(groups, 0)) as results:
                for _, result in results:
                    writer.writelines(f"{line}\n" for line in result.lines)
                    writer.flush()
                    repaired += result.repaired
            return repaired
        if JOB_COPY in str(path):
            raise RaymtError(
                f"{files[1]} lies in Ray's temporary copy of the working directory, which is "
                "deleted after the job. Give -o an absolute path."
            )
        with resumable(path, _settings(model, options), model.exact_name) as output:
            rest = output.skip_done(groups, input_name)
            with closing(translated(rest, output.progress.lines)) as results:
                for chunk, result in results:
                    output.append(chunk.lines, result.lines, result.repaired)
        return output.progress.repaired


def _checked(options: LineOptions, translator: Translator) -> LineOptions:
    """Check the options before Ray starts, and read the glossary, which nodes may not see."""
    options.translate(translator, [])
    source, target = (
        resolve_model_language(code, translator.languages)
        for code in (options.source, options.target)
    )
    path = options.keywords["glossary"]
    glossary = None if path is None else read_glossary(path, (source, target))
    keywords = options.keywords | {"glossary": glossary}
    return dataclasses.replace(options, source=source, target=target, keywords=keywords)


def _settings(model: PinnedModel, options: LineOptions) -> dict[str, str]:
    """Hash all that a resumed command must share with the stopped one, by its name in --help."""
    values = options.keywords | {"from": options.source, "to": options.target}
    values |= {"n_best": options.n_best, "pattern": values.pop("patterns")}
    if glossary := options.keywords["glossary"]:
        values["glossary"] = glossary.digest()
    flags = {f"--{key.replace('_', '-')}": value_hash(value) for key, value in values.items()}
    return {"MODEL": model.fingerprint, **flags}


def _translated(
    model: PinnedModel,
    options: LineOptions,
    workers: Workers,
    groups: Iterator[list[str]],
    before: int,
) -> Generator[tuple[Chunk, Translated], None, None]:
    """Yield each group with its translation, in order. Ray starts only if there is a group."""
    chunks = _numbered(groups, before)
    if not (first := next(chunks, None)):
        return
    is_callers = ray_is_running()
    # Ray prints its remarks, such as a worker's death, on standard output, among the translations.
    with redirect_stdout(sys.stderr), _ray_for(workers) as resources:
        from raymt.cluster.actor_pool import ActorPool  # Ray reads its settings on import

        device = workers.device if "GPU" in resources else "cpu"
        create = partial(Worker, model, options, device, resources["CPU"])
        pool = ActorPool(create, workers.count, resources, workers.wait)
        try:
            results = pool.map(chain([first], chunks))
            message = "Translated %s more lines" if before else "Translated %s lines"
            for chunk, result in with_progress(results, message, lambda own: len(own[0].lines)):
                for warning in result.warnings:
                    log.warning("%s", warning)
                yield chunk, result
        finally:
            if is_callers:  # a private Ray may have ended on the same signal, and would not answer
                pool.close()


def _numbered(groups: Iterator[list[str]], before: int) -> Iterator[Chunk]:
    for lines in groups:
        yield Chunk(before, lines)
        before += len(lines)


@contextmanager
def _ray_for(workers: Workers) -> Iterator[dict[str, int]]:
    """Join the cluster or start a private Ray, and yield one worker's resources on it."""
    address, threads, gpus = cluster_address(None), 1, 0
    if not address and not ray_is_running():
        threads = max(1, min(cores() // workers.count, torch.get_num_threads()))
        gpus = usable_gpus(workers.device)
        if (gpus or workers.device == "cuda") and gpus < workers.count:
            raise RaymtError(
                f"Each of {workers.count} worker(s) needs a GPU, and this machine has {gpus}. "
                "Lower --workers, give --device cpu, or set RAY_ADDRESS to a cluster that has them."
            )
        if not gpus and workers.count > cores():
            log.warning(
                "%d workers outnumber this machine's %d cores. Lower --workers, to save memory.",
                *(workers.count, cores()),
            )
    with connected_ray(address, workers.count * threads, gpus):
        import ray

        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        uses_gpus = workers.device == "cuda" or (workers.device == "auto" and has_gpus)
        yield {"CPU": threads} | ({"GPU": 1} if uses_gpus else {})
