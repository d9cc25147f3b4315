"""Warm-start a new language's modules as copies of an old language's, the donor's.

The donor's encoder and decoder already work with the frozen modules, so the copies have less to
learn. The embedding of a grown vocabulary starts from the base's in the same way.
"""

from dataclasses import dataclass
from functools import cache

import torch

from raymt.data.vocabulary_growth import old_spellings
from raymt.errors import RaymtError
from raymt.languages import Direction
from raymt.model.backbones.base import SIDES
from raymt.model.origin import Origin
from raymt.model.parameters import EMBEDDING_TENSOR, save_tensors, unflatten
from raymt.planning.corpora import Corpora
from raymt.planning.imported_tables import from_imported
from raymt.planning.piece_vectors import same_spelling
from raymt.planning.run_config import RunConfig
from raymt.planning.trainable import Trainable
from raymt.storage.model_folder import StoredModel, module_path
from raymt.storage.run_folder import RunFolder


@dataclass(frozen=True)
class WarmStart:
    """A new module, and the base model's module that it starts from."""

    module: str
    donor: str  # a module of the base
    language: str  # the donor's
    vocabularies: tuple[str, str] | None  # for an embedding: its own, and the donor's


def choose_warm_starts(run: RunConfig, corpora: Corpora, trainable: Trainable) -> list[WarmStart]:
    """Choose a donor for each module that `add-language` trains, as `train.init_from` says."""
    base, given = run.base, run.config.train.init_from
    if base and run.config.data.new_pieces:
        return _grown_embeddings(run, corpora, trainable, base)
    if base and corpora.origin and run.action == "add-language":
        return _on_an_import(corpora, trainable, corpora.origin, given != "random")
    if base is None or run.action != "add-language" or given == "random":
        return []
    known = [code for code in base.manifest.languages if code in base.sources | base.targets]
    if given not in ("auto", *known):
        raise RaymtError(
            f"train.init_from cannot be '{given}'. Use auto, random or one of the base's "
            f"languages: {', '.join(known)}."
        )
    architecture, group_of = corpora.architecture, run.config.model.group_of
    pieces = cache(lambda code: set(corpora.vocabulary(architecture.vocabulary(code)).pieces))

    @cache
    def donor_of(code: str) -> str:
        """Return the old language that shares its group, the most partners and the most pieces."""

        def fitness(donor: str) -> tuple[bool, int, int]:
            is_kin = group_of.get(code, code) == group_of.get(donor, donor)
            stand_ins = (_swap(pair, code, donor) for pair in trainable.directions if code in pair)
            partners = len(base.supervised.intersection(stand_ins))
            return is_kin, partners, len(pieces(code) & pieces(donor))

        return max((c for c in known if c != code), key=fitness) if given == "auto" else given

    starts: dict[str, WarmStart] = {}
    for direction in trainable.directions:
        for side, code in zip(SIDES, direction, strict=True):
            half = architecture.untuned_half(side, direction)
            # An old language's half is new only where modules belong to pairs. It then copies
            # the same language's half in the pair with the newcomer's donor.
            trained = base.sources if side == "encoder" else base.targets
            partner = direction[1] if code == direction[0] else direction[0]
            newcomer = partner if code in trained else code
            like = _swap(direction, newcomer, donor_of(newcomer))
            donor_half = architecture.untuned_half(side, like)
            for module, donor in zip(half.modules, donor_half.modules, strict=True):
                if trainable.may_change(module) and donor in base.manifest.modules:
                    by_piece = module in half.tables
                    vocabularies = (half.vocabulary, donor_half.vocabulary) if by_piece else None
                    start = WarmStart(module, donor, donor_of(newcomer), vocabularies)
                    starts.setdefault(module, start)
    return list(starts.values())


def _on_an_import(
    corpora: Corpora, trainable: Trainable, origin: Origin, with_layers: bool
) -> list[WarmStart]:
    """Start each new table from the imported one of its kind, and new layers from the imported."""
    architecture, starts = corpora.architecture, {}
    for direction in trainable.directions:
        for side, code in zip(SIDES, direction, strict=True):
            if added := origin.added.get(code):
                like = added.source_like if side == "encoder" else added.target_like
                half = architecture.untuned_half(side, direction)
                donor = architecture.untuned_half(side, (like, like))
                vocabularies = half.vocabulary, donor.vocabulary
                for module, old in zip(half.tables, donor.tables, strict=True):
                    starts[module] = WarmStart(module, old, like, vocabularies)
                if with_layers:
                    starts[half.layers[0]] = WarmStart(half.layers[0], donor.layers[0], like, None)
    return [start for start in starts.values() if trainable.may_change(start.module)]


def _grown_embeddings(
    run: RunConfig, corpora: Corpora, trainable: Trainable, base: StoredModel
) -> list[WarmStart]:
    """Return a start for each embedding whose vocabulary grows. The run must train all of them."""
    architecture, starts = corpora.architecture, []
    used = {name for direction in trainable.directions for name in architecture.modules(direction)}
    for vocabulary, code in {
        architecture.vocabulary(c): c for c in run.config.data.new_pieces
    }.items():
        origin = corpora.origin
        if origin and code not in origin.added and origin.two_vocabularies > origin.two_embeddings:
            raise RaymtError(
                "This Marian model's two vocabularies share one embedding, so neither can grow. "
                "Remove data.new_pieces, or add the text as a new language."
            )
        for module in base.manifest.modules:
            if architecture.rows_of(module) == vocabulary:
                if module not in used or not trainable.may_change(module):
                    raise RaymtError(
                        f"data.new_pieces adds rows to {module}, which this run does not train. "
                        f"Give it data and list it in any train.modules, or take {code} out."
                    )
                starts.append(WarmStart(module, module, code, (vocabulary, vocabulary)))
    return starts


def write_warm_starts(
    starts: list[WarmStart], run: RunConfig, corpora: Corpora, base: StoredModel
) -> None:
    """Write the starting weights to the run folder.

    Layers are copied whole. An embedding takes the donor's rows for the pieces that both
    vocabularies have, and its other rows are random. In a grown vocabulary, a new piece takes the
    mean of the old ones that spell it.
    """
    architecture = corpora.architecture
    for start in starts:
        tensors = base.tensors(start.donor)
        if start.vocabularies and start.donor == start.module:
            name, old = start.vocabularies[0], tensors[EMBEDDING_TENSOR]
            spellings = old_spellings(base.vocabulary(name), corpora.vocabulary(name))
            added = (old[ids].mean(0, keepdim=True) for ids in spellings)
            tensors = {EMBEDDING_TENSOR: torch.cat([old, *added])}
        elif start.vocabularies and corpora.origin:
            old = tensors[EMBEDDING_TENSOR]
            table = from_imported(old, start.vocabularies, start.language, corpora, corpora.origin)
            tensors = {EMBEDDING_TENSOR: table}
        elif start.vocabularies:
            own, theirs = same_spelling(*(corpora.vocabulary(n).pieces for n in start.vocabularies))
            flat = architecture.initial(start.module, run.config.train.seed)
            embedding = unflatten(flat, architecture.layout(start.module))[EMBEDDING_TENSOR]
            embedding[own] = tensors[EMBEDDING_TENSOR][theirs]
            tensors = {EMBEDDING_TENSOR: embedding}
        save_tensors(module_path(RunFolder(run.folder).warm_starts, start.module), tensors)


def _swap(direction: Direction, old: str, new: str) -> Direction:
    source, target = (new if code == old else code for code in direction)
    return source, target
