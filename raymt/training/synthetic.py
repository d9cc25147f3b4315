"""Generate synthetic data with the model in training, by pivoting or by back-translation."""

import dataclasses
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.uris import uri_of
from raymt.data.batching import BatchStream
from raymt.data.pairs import PairIndex, Pairs, write_index
from raymt.data.token_store import StoreWriter, TokenStore
from raymt.data.vocabulary import SpecialIds
from raymt.files import new_folder, seed_of
from raymt.planning.tasks import Phase, Synthesis
from raymt.records import HASHES, matches_hashes, write_hashes
from raymt.storage.run_folder import RunFolder, discard_synthetic, synthetic_pairs_in
from raymt.training.distributed_inference import (
    SEARCH_TOKENS,
    DistributedInference,
    InferenceRequest,
)
from raymt.training.worker import Worker

# A batch's target side is only carried along to the new pairs, and no model reads it. It is ended
# and padded with an id that no vocabulary has.
_CARRIED = SpecialIds(pad_id=-1, unk_id=-1, bos_id=-1, eos_id=-1)


def discard_if_damaged(run: Path, phase: Phase) -> str | None:
    """Delete a phase's pairs if they are not as they were written, and return a warning."""
    folder = RunFolder(run).synthetic_phase(phase.start)
    if uri_of(folder) and not transfers.fetch_folder(folder, HASHES):
        discard_synthetic(folder)  # its upload was cut short, or it is left from a deleted run
    if not (folder / HASHES).exists() or matches_hashes(folder):  # format 1 has no hashes
        return None
    discard_synthetic(folder)
    return (
        f"The synthetic pairs in {folder} are damaged, so they are generated again with the "
        "model's current weights."
    )


def synthesise(worker: Worker, phase: Phase) -> int | None:
    """Generate and store a phase's synthetic pairs. Every worker has to call it.

    Return the number of pairs on rank 0, or None if an earlier attempt has stored them already.
    """
    folder = RunFolder(worker.plan.folder).synthetic_phase(phase.start)
    # Only rank 0 checks, since NFS would cache the folder's absence on the other nodes.
    if worker.world.gather(worker.world.rank == 0 and folder.exists())[0]:
        return None
    total = 0
    if worker.world.rank > 0:
        for _ in _translate(worker, phase):
            pass
    else:
        with new_folder(folder) as partial:
            places = [synthetic_pairs_in(partial, number) for number in range(len(phase.syntheses))]
            writers = [(StoreWriter(place.source), StoreWriter(place.target)) for place in places]
            for number, sources, targets in _translate(worker, phase):
                writers[number][0].add(sources)
                writers[number][1].add(targets)
            for writer in chain.from_iterable(writers):
                writer.finish()
            total = sum(_index(worker, place) for place in places)
            write_hashes(partial)
        transfers.send_folder(folder, HASHES)
    worker.world.barrier()
    return total


def _translate(
    worker: Worker, phase: Phase
) -> Iterator[tuple[int, list[list[int]], list[list[int]]]]:
    """Yield batches of (index in `phase.syntheses`, synthetic sources, their original targets)."""
    streams = [_stream(worker, synthesis) for synthesis in phase.syntheses]
    counts = [
        min(len(stream), -(-synthesis.batches * worker.plan.settings.batch_tokens // SEARCH_TOKENS))
        for synthesis, stream in zip(phase.syntheses, streams, strict=True)
    ]
    # Directions take turns, so that each exchange has work for every worker.
    order = [
        (number, batch)
        for batch in range(max(counts, default=0))
        for number, count in enumerate(counts)
        if batch < count
    ]

    def request(number: int, batch: int) -> InferenceRequest:
        synthesis = phase.syntheses[number]
        encoder = worker.architecture.half("encoder", synthesis.direction)
        return synthesis.direction, streams[number].batch(batch, encoder.ids, _CARRIED)

    inference = DistributedInference(worker)
    answers = inference.answers(starmap(request, order), inference.translation)
    for (number, _), ((_, batch), translations) in zip(order, answers, strict=True):
        yield (
            number,
            translations,
            [row[: row.index(_CARRIED.eos_id)] for row in batch.target.tolist()],
        )


def _stream(worker: Worker, synthesis: Synthesis) -> BatchStream:
    seed = seed_of(worker.plan.settings.seed, synthesis.key)
    return BatchStream(worker.reader.fetch_pairs(synthesis.corpus), SEARCH_TOKENS, seed)


def _index(worker: Worker, place: Pairs) -> int:
    """Index the stored pairs, and return how many are kept.

    Runaway translations are dropped, unless the model is so young that it makes nothing else.
    """
    keep = worker.plan.row_filter
    lenient = dataclasses.replace(
        keep, max_length=min(4 * keep.max_length + 20, 8000), max_ratio=1e9
    )
    for rule in (dataclasses.replace(keep, max_ratio=min(keep.max_ratio, 2.5)), lenient):
        write_index(place.index, TokenStore(place.source), TokenStore(place.target), rule)
        if count := len(PairIndex(place)):
            break
    return count
