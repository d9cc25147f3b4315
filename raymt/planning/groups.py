"""Settle the groups of languages that share layers: a base model's, a config's or proposed ones."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from raymt.config.schema import Config
from raymt.data.vocabulary import Vocabulary
from raymt.errors import RaymtError
from raymt.model.sharing import Groups, joined
from raymt.storage.model_folder import Manifest

_SHORTEST = 3  # letters; shorter pieces are the same in all the languages of a script
_LEAST_OVERLAP = 0.08  # of two groups that are joined
_LEAST_AFFINITY = 0.99  # their overlap over the usual one, which is 1 if there are only two


def with_groups(config: Config, groups: Groups) -> Config:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, groups=groups))


def with_base_groups(config: Config, base: Manifest) -> Config:
    """Add the base model's groups to the config's. None of its languages may change group."""
    if config.model.groups == "auto":
        return config
    old = base.model.group_of
    for code, name in config.model.group_of.items():
        if code in base.languages and name != (own := old.get(code, code)):
            raise RaymtError(
                f"model.groups puts {code} in {name}, but in the base model its group is called "
                f"{own}, and has its layers. To add a language to it, give "
                f"model.groups.{own}=CODE."
            )
    return with_groups(config, joined(base.model.named_groups, config.model.named_groups))


def letter_pieces(vocabulary: Vocabulary) -> frozenset[str]:
    """Return the pieces that tell languages apart: those of several letters, in lower case."""
    spellings = (piece.lstrip("\u2581").lower() for piece in vocabulary.pieces)
    return frozenset(text for text in spellings if len(text) >= _SHORTEST and "<" not in text)


def propose(pieces: Mapping[str, frozenset[str]], base: Manifest | None = None) -> Groups:
    """Group languages by the overlap of their pieces, with average-linkage clustering.

    Two groups are joined if they overlap more than is usual for their languages, as some, such as
    English, overlap with all. New languages may join the groups of a `base` model, but no two of
    those are joined. A new group is named after its first language.
    """
    old = base.model.group_of if base else {}
    fixed = {old.get(code, code) for code in base.languages} if base else set()
    codes, groups = list(pieces), dict[str, list[str]]()
    for code in codes:
        groups.setdefault(old.get(code, code), []).append(code)
    overlap = _overlaps([pieces[code] for code in codes])
    usual = (overlap.sum(1) - overlap.diagonal()) / max(1, len(codes) - 1) + 1e-9
    affinity = overlap * usual.mean() / np.outer(usual, usual)
    names, place = list(groups), {code: i for i, code in enumerate(codes)}
    weights = np.zeros((len(names), len(codes)))
    for row, name in enumerate(names):
        weights[row, [place[code] for code in groups[name]]] = 1
    is_fixed = np.array([name in fixed for name in names])
    while len(names) > 1:
        means = weights / weights.sum(1, keepdims=True)
        allowed = (means @ overlap @ means.T >= _LEAST_OVERLAP) & ~np.outer(is_fixed, is_fixed)
        between = np.triu(means @ affinity @ means.T, 1) * allowed
        if between.max() < _LEAST_AFFINITY:
            break
        kept, gone = map(int, np.unravel_index(between.argmax(), between.shape))  # fixed come first
        groups[names[kept]] += groups.pop(names.pop(gone))
        weights[kept] += weights[gone]
        weights, is_fixed = np.delete(weights, gone, 0), np.delete(is_fixed, gone)
    found = {name: tuple(members) for name, members in groups.items() if members != [name]}
    return joined(base.model.named_groups if base else {}, found)


def _overlaps(pieces: Sequence[frozenset[str]]) -> NDArray[np.float64]:
    """Return, for each two languages, the share of the smaller set of pieces that both have."""
    return np.array([[len(a & b) / max(1, min(len(a), len(b))) for b in pieces] for a in pieces])
