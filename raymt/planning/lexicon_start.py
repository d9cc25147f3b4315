"""The lexicon start: give pieces that translate each other nearly the same first embedding.

All encoders start with the same layers, as do all decoders. With such embeddings too, the languages
begin in one space, and do not have to find it by training.

The languages are joined in a spanning tree of the pairs that have data. A root has random
embeddings, or a base model's trained ones. Every other language takes its own from its parent's.
"""

import heapq
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from raymt.files import seed_of
from raymt.languages import Direction
from raymt.model.backbones.base import SIDES
from raymt.model.parameters import EMBEDDING_TENSOR, load_tensors, save_tensors
from raymt.planning.piece_vectors import MOST_CELLS, same_spelling, translated
from raymt.planning.prepare import PreparedRun
from raymt.storage.model_folder import module_path
from raymt.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# The cells of word alignment: at least for one pair of languages, and at most in a whole run.
_FEWEST_CELLS, _CELLS_A_RUN = 500_000, 100_000_000


def write_lexicon_starts(prepared: PreparedRun) -> dict[str, Path]:
    """Write the first weights of the run's new embeddings, and return each one's file."""
    plan, folder = prepared.plan, RunFolder(prepared.run.folder).warm_starts
    if prepared.corpora.origin:  # on an imported model, this is part of the warm start
        return {}
    users: defaultdict[str, set[str]] = defaultdict(set)  # the languages of each new embedding
    paired = {code for direction in prepared.curriculum.parts for code in direction}
    for task in plan.tasks:
        for side, code in zip(SIDES, task.direction, strict=True):
            name = plan.architecture.half(side, task.direction).embedding
            if code in paired and name in plan.trainable - plan.inherited:
                users[name].add(code)
    if not users:
        return {}
    log.info("Aligning words, to start the embeddings in one space")

    # A vocabulary of several languages gives a piece the mean of its vectors, weighed by its use.
    sums: dict[str, Tensor] = {}
    files = {}
    for code, vectors, counts in _language_vectors(prepared):
        for name in [name for name in users if code in users[name]]:
            is_shared = name in sums or len(users[name]) > 1
            users[name].remove(code)
            table = vectors
            if is_shared:
                sums[name] = sums.get(name, 0) + vectors * (counts[:, None] + 1e-3)
                if users[name]:
                    continue
                table = normalize(sums.pop(name))
            files[name] = module_path(folder, name)
            save_tensors(files[name], {EMBEDDING_TENSOR: table})
    return files


def spanning_tree(sizes: Mapping[Direction, int], known: Collection[str]) -> dict[str, str | None]:
    """Return each language's parent, or None for a root. Parents come before their children.

    `sizes` has the sentence pairs of each direction. The `known` languages are roots. Where none
    can be reached, the language with the most data is one. A link costs more the less data it has,
    and each language takes its cheapest path from a root, since errors add up along it.
    """
    links: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for (a, b), size in sizes.items():
        links[a][b] = links[b][a] = size
    by_data = sorted(links, key=lambda code: -sum(links[code].values()))
    parents: dict[str, str | None] = {}
    for roots in ([code for code in by_data if code in known], *([code] for code in by_data)):
        queue: list[tuple[float, int, str, str | None]] = [(0, 0, code, None) for code in roots]
        heapq.heapify(queue)
        while queue:
            cost, _, code, parent = heapq.heappop(queue)
            if code not in parents:
                parents[code] = parent
                for other, size in links[code].items():
                    heapq.heappush(queue, (cost + size**-0.5, len(parents), other, code))
    return parents


def _language_vectors(prepared: PreparedRun) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each language with a vector for each of its pieces, and how often each was seen."""
    run, corpora, architecture = prepared.run, prepared.corpora, prepared.plan.architecture
    parts = prepared.curriculum.parts
    sizes = {direction: sum(part.size for part in own) for direction, own in parts.items()}
    trained = _trained_embeddings(prepared)
    parents = spanning_tree(sizes, trained)
    children = [code for code, parent in parents.items() if parent]
    cells = min(MOST_CELLS, max(_FEWEST_CELLS, _CELLS_A_RUN // max(1, len(children))))
    vectors: dict[str, Tensor] = {}  # of the parents
    for code, parent in parents.items():
        vocabulary = corpora.vocabulary(architecture.vocabulary(code))
        random = torch.Generator().manual_seed(seed_of(run.config.train.seed, "lexicon", code))
        own = normalize(torch.randn(len(vocabulary), architecture.settings.width, generator=random))
        if code in trained:
            own = load_tensors(trained[code])[EMBEDDING_TENSOR]
        elif parent:
            lexicon = corpora.lexicon((code, parent), cells)
            pieces = corpora.vocabulary(architecture.vocabulary(parent)).pieces
            own = translated(
                vectors[parent], lexicon, same_spelling(vocabulary.pieces, pieces), own
            )
        if code in parents.values():
            vectors[code] = own
        yield code, own, torch.from_numpy(corpora.piece_counts(code, len(vocabulary))).float()


def _trained_embeddings(prepared: PreparedRun) -> dict[str, Path]:
    """Return the file of an embedding for each language of the base model, if there is one."""
    base, files = prepared.run.base, {}
    if base:
        others = {(task.source, task.target) for task in base.manifest.trained} - base.supervised
        for direction in (*sorted(others), *sorted(base.supervised, reverse=True)):  # the last wins
            for code, half in zip(direction, base.architecture.halves(direction), strict=True):
                files[code] = half.embedding
        return {code: base.module_file(name) for code, name in files.items()}
    return {}
