"""Choose which of an imported model's languages each new one is like."""

import dataclasses
from collections.abc import Callable, Sequence

from raymt.data.readers.language_codes import exact_spellings, resolve_language
from raymt.errors import RaymtError
from raymt.languages import Direction
from raymt.model.origin import IMPORTED, Added, Origin
from raymt.planning.run_config import RunConfig


def with_new_languages(run: RunConfig, covers: Callable[[Direction], bool]) -> Origin | None:
    """Return the base model's origin, if it was imported, with the languages that the run adds.

    On each side, a new language is like the one in train.init_from. If the model lacks that one on
    that side, it is like the first language that it has data with, or else the model's first.
    """
    if not run.base or not (origin := run.base.manifest.origin):
        return None
    train, known = run.config.train, [*dict.fromkeys(origin.sources + origin.targets)]
    given = resolve_language(train.init_from, known)
    if given not in ("auto", "random", *known):
        raise RaymtError(
            f"train.init_from cannot be '{given[:60]}'. Use auto, random or one of the imported "
            f"model's languages: {', '.join(known)}."
        )

    def like(code: str, candidates: Sequence[str]) -> str:
        partners = [other for other in run.config.languages if covers((code, other))]
        return next(own for own in (given, *partners, *candidates) if own in candidates)

    added, width = dict(origin.added), train.adapter_width * (train.adapter == "language")
    for code in run.config.languages if width and run.languages == run.base.languages else ():
        if code in added and not added[code].adapter_width:
            raise RaymtError(
                f"{code} was added with layers of its own, so its other side has them too. Remove "
                "train.adapter."
            )
    for code in run.languages[len(run.base.languages) :]:
        if code.lower().startswith(IMPORTED):
            raise RaymtError(f"'{code}' names the imported model's modules. Choose another code.")
        if own := exact_spellings([code], known).get(code):
            raise RaymtError(
                f"The imported model already has {code}, and calls it {own}. Write {own} in "
                f"`languages`; files that are named {code} are still found."
            )
        added[code] = Added(like(code, origin.sources), like(code, origin.targets), width)
    return dataclasses.replace(origin, added=added)
