"""Write a model's card, `README.md`, from its manifest and its history.

Whatever a user has named goes in a code span, so Markdown shows it as text.
"""

import json
import logging
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from raymt.files import write_bytes
from raymt.languages import Direction, direction_name, row_name
from raymt.messages import listed
from raymt.model.adapters import tuned_directions
from raymt.storage.history import HISTORY, Stage, card_files, weights_hash, write_history
from raymt.storage.model_folder import Ancestor, StoredModel

log = logging.getLogger(__name__)

CARD = "README.md"

_MOST_LISTED = 30  # languages or directions in one list
_ROLES = {"train": "Training", "mono": "Monolingual", "valid": "Validation", "test": "Test"}
_BRIDGES = {"pivot": "synthetic data through a pivot", "denoise": "denoising", "none": "no bridge"}


def write_card(model: StoredModel, stages: Sequence[Stage]) -> None:
    """Write the card and the history into a model's folder. A README of the user's stays."""
    model, own = model.in_domain(None), card_files(model.folder)
    names = chain([CARD], (f"README.raymt-{number}.md" for number in count(1)))
    name = next(n for n in names if Path(n) in own or not os.path.lexists(model.folder / n))
    if name != CARD:
        log.warning("The model's %s is yours, so its new card is %s.", CARD, name)
    blocks = chain(
        _summary(model), _directions(model), _scores(model, stages), _lineage(model, stages)
    )
    write_bytes(model.folder / name, ("\n\n".join(blocks) + "\n").encode())
    write_history(model.folder, stages, model.folder / name)


def _summary(model: StoredModel) -> Iterator[str]:
    manifest, settings = model.manifest, model.manifest.model
    parameters = sum(map(model.architecture.size, manifest.modules))
    sizes = (f"{_code(name)} {entry.size:,}" for name, entry in manifest.vocabularies.items())
    backbone = "LSTM" if settings.backbone == "lstm" else "Transformer"
    source, target = model.directions[0]
    yield f"# Translation model {model.id}"
    if origin := manifest.origin:
        terms = f"has the licence {_code(origin.licence)}" if origin.licence else "names no licence"
        yield (
            f"This model is derived from {_code(origin.name)} ({origin.family}), and the "
            f"credit for that belongs to its makers. Its card {terms}. Check its terms before you "
            "use or pass on this model."
        )
    actions = [step.action for step in manifest.lineage]
    made = "imported into" if actions == ["import"] else "trained with"
    yield f"This model was {made} raymt. To translate with it, run this in its folder:"
    yield f"    raymt translate . --from {source} --to {target} < input.txt"
    yield _bullets(
        f"Languages: {', '.join(map(_code, model.languages))}.",
        f"Architecture: {settings.architecture} {backbone}, with {settings.encoder_layers}+"
        f"{settings.decoder_layers} layers of width {settings.width}.",
        *_sharing(model),
        f"Parameters: {parameters:,}, in {len(manifest.modules)} modules.",
        f"Pieces in each vocabulary: {_listed(sizes)}.",
    )


def _sharing(model: StoredModel) -> Iterator[str]:
    """Say which layers are shared and by whom, and what has adapters of its own."""
    settings = model.manifest.model
    if settings.sharings:
        encoder, decoder = (
            _code(" ".join(own or ["language"]))
            for own in (settings.encoder_sharing, settings.decoder_sharing)
        )
        yield f"Owners of the layers: {encoder} in the encoder, and {decoder} in the decoder."
    for name, codes in settings.named_groups.items():
        yield f"Group {_code(name)}: {_listed(map(_code, codes))}."
    for domain, directions in tuned_directions(model.manifest.tuned).items():
        use = f"for {_code('--domain ' + domain)}" if domain else "of single directions"
        yield f"Adapters {use}: {_listed(_code(direction_name(d)) for d in directions)}."
        if stale := tuned_directions(model.manifest.stale_adapters).get(domain):
            names = _listed(_code(direction_name(d)) for d in stale)
            yield f"Stale adapters {use}, which are refused until they are trained again: {names}."


def _directions(model: StoredModel) -> Iterator[str]:
    """Say which directions had parallel data, and how each of the others is served."""
    by_source: dict[str, dict[str, list[str]]] = {}
    for direction in model.directions:
        kinds = by_source.setdefault(direction[0], {})
        kinds.setdefault(_kind(model, direction), []).append(_code(direction[1]))
    kinds_used = sorted({kind for kinds in by_source.values() for kind in kinds})
    zero_shot = len(model.directions) - len(model.supervised & {*model.directions})
    yield "## Directions"
    if zero_shot:
        yield (
            f"The model saw no parallel data for {zero_shot:,} of its {len(model.directions):,} "
            "directions. Check a zero-shot direction's quality before you rely on it."
        )
    elif model.manifest.origin:
        yield "The imported model's own card says what data its directions had."
    else:
        yield "Every direction was trained on parallel data, so none is zero-shot."
    rows = (
        [_code(source), *(_listed(kinds.get(kind, ())) for kind in kinds_used)]
        for source, kinds in by_source.items()
    )
    yield _table(["From", *(f"To, {kind}" for kind in kinds_used)], rows)


def _kind(model: StoredModel, direction: Direction) -> str:
    if not model.is_direct(direction):
        return f"zero-shot (in two steps, through {_code(model.hub(direction))})"
    bridge = model.bridge(direction)
    return f"zero-shot ({_BRIDGES[bridge]})" if bridge else "supervised"


def _scores(model: StoredModel, stages: Sequence[Stage]) -> Iterator[str]:
    """Give each direction's newest score, if its modules have not changed since it was taken."""
    yield "## Scores"
    unscored: set[Direction] = set()
    for domain in (*model.domains, None):
        view, unscored = (
            model.in_domain(domain),
            set(model.domains.get(domain or "", model.directions)),
        )
        for stage in reversed(stages):
            held = [
                (direction, row)
                for row in stage.scores
                if (direction := (row["source"], row["target"])) in unscored
                and row["weights"] == weights_hash(view, direction)
            ]
            if held:
                yield from _scores_of(stage, held, view)
            unscored -= {direction for direction, _ in held}
    if unscored:
        names = _listed(_code(direction_name(d)) for d in model.directions if d in unscored)
        yield f"There is no score on record for {names}. `raymt evaluate` can measure them."


def _scores_of(
    stage: Stage, held: list[tuple[Direction, Any]], model: StoredModel
) -> Iterator[str]:
    role, settings = stage.scored_on, stage.settings
    corpora = _listed(map(_code, stage.corpora[role])) or "held out from the training data"
    beam, penalty = (_code(settings[f"decode.{key}"]) for key in ("beam", "length_penalty"))
    text = f"These are on the {_ROLES[role].lower()} data ({corpora}), "
    text += f"with beam {beam} and length penalty {penalty}."
    if model.domain:
        text += f" They need {_code('--domain ' + model.domain)}."
    if role == "valid":
        text += " That data also chose the weights, so these scores may be optimistic."
    if stage.model != model.id:
        text += f" They were measured on the model {_code(stage.model)}, "
        text += "which has the same weights for these directions."
    yield text
    rows = (
        [
            _code(row_name(row)),
            model.kind(d),
            f"{row['lines']:,}",
            f"{row['bleu']:.2f}",
            f"{row['chrf']:.2f}",
        ]
        for d, row in held
    )
    yield _table(["Direction", "Kind", "Lines", "BLEU", "chrF"], rows, numbers_from=2)
    signatures: dict[tuple[str, str], dict[str, None]] = {}  # each one's target languages
    for (_, target), row in held:
        for metric, key in (("BLEU", "signature"), ("chrF", "chrf_signature")):
            signatures.setdefault((metric, row[key]), {})[target] = None
    yield _bullets(
        *(
            f"sacreBLEU's signature for {metric} into {_listed(map(_code, targets))}: {_code(text)}"
            for (metric, text), targets in signatures.items()
        )
    )


def _lineage(model: StoredModel, stages: Sequence[Stage]) -> Iterator[str]:
    yield "## Lineage"
    yield f"These commands made the model, in this order. `{HISTORY}` has the same as JSON."
    by_model = {stage.model: stage for stage in stages}
    for number, ancestor in enumerate(model.manifest.lineage, 1):
        yield f"### {number}. {_code('raymt ' + ancestor.action)} made {_code(ancestor.model)}"
        yield from _stage(ancestor, by_model.get(ancestor.model))


def _stage(ancestor: Ancestor, stage: Stage | None) -> Iterator[str]:
    if ancestor.action == "merge":
        yield "It joined the modules of the models above, and changed no weight."
        return
    if ancestor.action == "import":
        yield "It converted the public model. Every direction that this had counts as supervised."
        return
    if stage is None:
        yield "Its data and settings are not on record."
        return
    steps = ", ".join(f"{step:,}" for step in stage.chosen)
    pairs = (f"{_code(name)} {size:,}" for name, size in stage.pairs.items())
    yield _bullets(
        *([f"Base: {_code(stage.base_version)}."] if stage.base_version else []),
        *(
            f"{title} data: {_listed(map(_code, stage.corpora[role]))}."
            for role, title in _ROLES.items()
            if stage.corpora[role]
        ),
        f"Sentence pairs: {_listed(pairs)}.",
        f"Training: {stage.steps:,} steps on {stage.target_tokens:,} target tokens, with raymt "
        f"{_code(stage.raymt)}.",
        *([f"Trained modules: {_listed(map(_code, stage.modules))}."] if stage.modules else []),
        f"Weights: {'the mean of steps' if len(stage.chosen) > 1 else 'those of step'} {steps}.",
    )
    if stage.ended_from:
        yield (
            f"The run was ended early, after {stage.steps:,} of {stage.ended_from:,} planned "
            "steps. So it may not have reached the decay and the phases that its settings name."
        )
    yield "The settings were:"
    for section in ("data.", "model.", "train."):
        words = (f"{k}={_value(v)}" for k, v in stage.settings.items() if k.startswith(section))
        lines = textwrap.wrap(
            _printable(" ".join(words)), 96, break_long_words=False, break_on_hyphens=False
        )
        yield textwrap.indent("\n".join(lines), "    ")


def _value(value: Any) -> str:
    """Return a setting's value as an override would give it."""
    if isinstance(value, list):
        return f"[{','.join(map(_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _code(value: object) -> str:
    """Return a code span that no text can break out of."""
    text = _printable(str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _listed(items: Iterable[str]) -> str:
    return listed(items, _MOST_LISTED)


def _bullets(*lines: str) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(header: list[str], rows: Iterable[list[str]], numbers_from: int | None = None) -> str:
    text_columns = len(header) if numbers_from is None else numbers_from
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
