"""Write a public model as a model folder."""

import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from raymt.config.convert import build
from raymt.config.schema import DecodeSettings, ModelSettings
from raymt.errors import RaymtError
from raymt.files import file_hash, new_folder, write_bytes
from raymt.importing.families import Family, family_of
from raymt.importing.prompts import find_prompts
from raymt.importing.source import Source
from raymt.importing.tokenisers import Tokeniser
from raymt.importing.weights import SourceWeights
from raymt.languages import all_directions, check_codes
from raymt.model.architectures import Architecture, build_architecture
from raymt.model.backbones.base import SIDES
from raymt.model.origin import Origin
from raymt.model.parameters import EMBEDDING_TENSOR
from raymt.storage.model_card import write_card
from raymt.storage.model_folder import (
    Manifest,
    SourceLengths,
    StoredModel,
    StoredVocabulary,
    Trained,
    module_path,
    vocabulary_path,
)

log = logging.getLogger(__name__)

_LENGTHS = SourceLengths(usual=100, longest=250)  # these models were trained on single sentences
_BEAM = 4
_UNLIKELY = 20  # how far a new piece's bias lies below all the others
_ADDED_PIECES = 4000  # the default size of an added language's vocabulary


def import_source(source: Source, folder: Path, languages: Sequence[str]) -> None:
    """Write the model folder. With `languages`, it has only the directions among those."""
    check_codes(languages)
    family = family_of(source.config, source.name)
    try:
        _write(source, family, folder, languages)
    except (KeyError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise RaymtError(
            f"The files of {source.name} are not those of a usual {family.name} model "
            f"({error!r:.100}). Save the model and its tokeniser again with transformers."
        ) from None


def _write(source: Source, family: Family, folder: Path, wanted: Sequence[str]) -> None:
    config, given = source.config, family.settings(source.config)
    tokenisers = [Tokeniser(source, side) for side in SIDES]
    special = config["pad_token_id"], config.get("decoder_start_token_id"), config["eos_token_id"]
    pad_id, bos_id, eos_id = (special[0] if number is None else number for number in special)
    sizes = config["vocab_size"], config.get("decoder_vocab_size") or config["vocab_size"]
    own = [t.vocabulary(n, pad_id, bos_id, eos_id) for t, n in zip(tokenisers, sizes, strict=True)]
    prompts = find_prompts(source, tokenisers[0], own[0], wanted)
    two_embeddings = not config.get("share_encoder_decoder_embeddings", True)
    origin = Origin(
        name=source.name,
        family=family.name,
        licence=source.licence(),
        **prompts._asdict(),
        ids=own[0].special_ids,
        two_vocabularies=two_embeddings or own[0].hash != own[1].hash,
        two_embeddings=two_embeddings,
    )
    vocabularies = dict(zip(map(origin.vocabulary, SIDES), own, strict=True))
    languages = tuple(dict.fromkeys(origin.sources + origin.targets))
    check_codes(languages)

    weights = SourceWeights(source, family)
    given |= {"architecture": "imported", "tied_output": weights.untied_output() is None}
    settings = build(ModelSettings, given, "model")
    pieces = {name: len(vocabulary) for name, vocabulary in vocabularies.items()}
    architecture = build_architecture(settings, languages, pieces, origin=origin)
    directions = list(filter(architecture.has, all_directions(languages)))
    beam = (config | source.json("generation_config.json")).get("num_beams") or _BEAM
    with new_folder(folder, alone=True) as partial:
        for name, vocabulary in vocabularies.items():
            write_bytes(vocabulary_path(partial, name), vocabulary.content)
        usual_file, hashes = vocabulary_path(partial, origin.vocabulary("encoder")), {}
        for name, tensors in _modules(architecture, directions[0], weights, family, sizes):
            log.info("Writing %s", name)
            (path := module_path(partial, name)).parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path)  # which needs no second copy, but lets only its owner read
            shutil.copymode(usual_file, path)
            hashes[name] = file_hash(path)
            tensors.clear()  # before the next module is read
        Manifest(
            languages=languages,
            model=settings,
            decode=DecodeSettings(beam=beam),
            trained=tuple(Trained(*direction, "supervised") for direction in directions),
            modules=dict(sorted(hashes.items())),
            vocabularies={k: StoredVocabulary(len(v), v.hash) for k, v in vocabularies.items()},
            lengths=dict.fromkeys(languages, _LENGTHS),
            lineage=(),
            vocab_size=_ADDED_PIECES,
            vocab_type="bpe",
            origin=origin,
        ).with_ancestor("import").write(partial)
        write_card(StoredModel(partial), [])


def _modules(
    architecture: Architecture,
    direction: tuple[str, str],
    weights: SourceWeights,
    family: Family,
    row_counts: tuple[int, int],
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each module's name and tensors. Every direction has the same modules.

    `row_counts` are the sizes of the source model's encoder and decoder embeddings.
    """
    settings, (encoder, decoder) = architecture.settings, architecture.halves(direction)
    pad_id = decoder.ids.pad_id
    divides = settings.scale_embeddings and not family.scales_as_raymt
    scale = math.sqrt(settings.width) if divides else 1

    def table(
        module: str, rows: Tensor | None, row_count: int, divisor: float = scale
    ) -> tuple[str, dict[str, Tensor]]:
        """Add the rows of added pieces, as copies of padding's, which a model never writes."""
        shape = architecture.layout(module)[EMBEDDING_TENSOR].shape
        if rows is None or rows.shape != (row_count, *shape[1:]):
            raise ValueError(f"{module} does not have the size that config.json gives")
        whole = torch.cat([rows, rows[[pad_id] * (shape[0] - row_count)]])
        if whole.dim() == 1:  # Marian's padding has a row of zeros, and so needs a low bias
            whole[len(rows) :] = rows.min() - _UNLIKELY
        return module, {EMBEDDING_TENSOR: whole.div_(divisor)}

    for half in (encoder, decoder):
        (name,) = half.layers
        yield name, weights.layers(half.side, architecture.layout(name), settings)
    for name, half in {encoder.embedding: encoder, decoder.embedding: decoder}.items():
        yield table(name, weights.embedding(half.side), row_counts[SIDES.index(half.side)])
    if decoder.untied_output:
        yield table(decoder.untied_output, weights.untied_output(), row_counts[1])
    if decoder.output_bias:
        yield table(decoder.output_bias, weights.output_bias(row_counts[1]), row_counts[1], 1)
