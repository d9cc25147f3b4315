"""The notes that `raymt plan` and `raymt train` print about a prepared run."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from raymt.config.schema import CLEANING_RULES, CORPUS_LISTS
from raymt.data.checks.text import garbled
from raymt.languages import Direction, direction_name
from raymt.messages import listed
from raymt.model.sharing import among
from raymt.planning.corpora import describe_dropped
from raymt.planning.curriculum import Curriculum
from raymt.planning.prepare import PreparedRun
from raymt.planning.run_config import RunConfig
from raymt.planning.schedule import learning_rate
from raymt.storage.run_folder import RunFolder

_MOST_LISTED = 12
_MOST_AFFECTED = 60
_QUOTED = 80  # characters of a sentence
_DECLARES_ENCODING = re.compile(r"\.(tmx|xml|sgml?)\b", re.IGNORECASE)
_ROWS_READ = 1000  # of a corpus, to look for a wrong encoding
_RATES_TRIED = 10_000  # steps that are sampled to find the learning rate's peak
_MODEL_MOVES = "moves to previous-models/ when the new one is finished"
_BRIDGE_ADVICE = {
    "none": "Translate with --via, or set train.bridge to denoise or, better, pivot.",
    "denoise": "Denoising tasks will join them (train.bridge=denoise). train.bridge=pivot goes "
    "further, and comes close to translating through a pivot.",
    "pivot": "A last phase will join them, by training on pairs made through a pivot.",
}


def notes_on(prepared: PreparedRun) -> list[str]:
    """Return what the user should know about the run before it trains."""
    return [
        *_describe_overlap(prepared),
        *cleaning_notes(prepared),
        *_group_notes(prepared),
        *_island_notes(prepared.curriculum, prepared.plan.settings.lexicon_start),
        *_base_model_notes(prepared),
        *_prompt_notes(prepared),
        *_augmentation_notes(prepared),
        *_unused_input_notes(prepared),
        *_length_notes(prepared),
        *_validation_notes(prepared),
    ]


def _describe_overlap(prepared: PreparedRun) -> Iterator[str]:
    """Count the lines that are excluded to keep the training and the test data disjoint."""
    if counts := prepared.corpora.overlap_counts:
        by_language = listed(f"{count:,} in {code}" for code, count in counts.items())
        yield (
            f"Training lines that are also in data.valid or data.test are dropped: {by_language}. "
            "`raymt data check` shows examples."
        )
    if count := prepared.excluded_test_count:
        yield f"{count:,} row(s) of data.test are not scored, since the base was trained on them."


def cleaning_notes(prepared: PreparedRun) -> Iterator[str]:
    """Give each cleaning rule's count over all the corpora, with a row that it drops."""
    cleaning = prepared.corpora.cleaning
    if not cleaning:
        return
    report = cleaning.report()
    for rule in CLEANING_RULES:
        if found := [entry for entry in report if rule in entry["dropped"]]:
            count = sum(entry["dropped"][rule] for entry in found)
            sample = next(one for one in found[0]["samples"] if one["rule"] == rule)
            texts = " / ".join(f"'{text[:_QUOTED]}'" for text in sample["text"].values())
            yield (
                f"data.clean drops {count:,} row(s) by the rule {rule}, such as {texts} "
                f"({found[0]['path']}, row {sample['row']:,})."
            )
    yield from cleaning.warnings()[:_MOST_LISTED]


def _group_notes(prepared: PreparedRun) -> Iterator[str]:
    """List the groups that share layers, in a form that a config takes."""
    model, languages = prepared.run.config.model, prepared.run.languages
    if "group" in model.sharings:
        groups = among(model.named_groups, languages)
        entries = ", ".join(f"{name}: [{', '.join(codes)}]" for name, codes in groups.items())
        alone = [code for code in languages if code not in model.group_of and code not in groups]
        rest = f" In no group: {listed(alone)}." if alone else ""
        yield f"The groups that share layers are {{{entries}}}.{rest}"


def _island_notes(curriculum: Curriculum, lexicon_start: bool) -> Iterator[str]:
    """Name the zero-shot directions that cross islands, and say what the bridge does for them."""
    islands = curriculum.islands
    if not islands.stranded:
        return
    bleu = "a lower BLEU than through a pivot" if lexicon_start else "a BLEU near 0"
    advice = _BRIDGE_ADVICE[curriculum.bridge]
    if curriculum.bridge == "none":
        advice = f"With train.bridge=none expect {bleu} there. {advice}"
    if curriculum.bridge != "none" and curriculum.unbridged:
        advice = (
            f"Even with train.bridge={curriculum.bridge}, expect {bleu} in "
            f"{_names(curriculum.unbridged)}: only parallel data can join those languages."
        )
    groups = listed("{" + listed(group) + "}" for group in islands.groups)
    yield (
        f"The parallel data leaves {len(islands.groups)} islands: {groups}. No direction joins "
        "them, so nothing holds them to one representation, and zero-shot translation across "
        f"them ({_names(islands.stranded)}) {'suffers' if lexicon_start else 'collapses'}. {advice}"
    )


def _augmentation_notes(prepared: PreparedRun) -> Iterator[str]:
    """Name the directions that `train.augment` cannot teach, because of a frozen module."""
    plan = prepared.plan
    tasks = [task for task in plan.tasks if task.kind == "supervised" and not plan.augments(task)]
    if plan.settings.augment and tasks:
        yield (
            f"train.augment is not used for {_names([task.direction for task in tasks])}, whose "
            "frozen modules were trained without it. Their placeholders and tags are still kept, "
            "and are placed by alignment. To change that, first fine-tune all of the base with it."
        )


def _base_model_notes(prepared: PreparedRun) -> Iterator[str]:
    """Say which modules a run on a base model trains, and what that means for the others."""
    plan, action, base = prepared.plan, prepared.run.action, prepared.run.base
    config = prepared.run.config
    trainable = listed(sorted(plan.trainable))
    if prepared.model_decode != config.decode:
        yield (
            "`decode` applies only to this run's scores. The model keeps the base's decoding "
            "settings, so that the directions which are not trained do not change."
        )
    if base and action == "finetune":
        affected = listed(map(direction_name, prepared.affected), _MOST_AFFECTED)
        only = f", only with --domain {plan.settings.domain}" if plan.settings.domain else ""
        yield f"Fine-tuning {trainable} affects: {affected}{only}."
        for name in dict.fromkeys(map(plan.architecture.vocabulary, config.data.new_pieces)):
            old, new = base.manifest.vocabularies[name].size, plan.architecture.sizes[name]
            yield f"The vocabulary of {name} gains {new - old:,} pieces, and then has {new:,}."
        changed = set() if plan.settings.domain else set(prepared.affected)
        if stale := [name for name, own in base.domains.items() if changed.intersection(own)]:
            yield (
                f"This changes the layers beneath the domains {listed(stale)}. The new model "
                "refuses them until you train each again, with train.adapter=NAME."
            )
    elif action == "add-language":
        frozen = listed(name for name in plan.modules if name not in plan.trainable)
        donors = listed(dict.fromkeys(start.language for start in prepared.warm_starts))
        origin = f"a copy of {donors}" if donors else "random weights"
        origin += " and a lexicon" if plan.settings.lexicon_start else ""
        yield f"Training {trainable}, from {origin}. Frozen: {frozen or 'nothing'}."


def _prompt_notes(prepared: PreparedRun) -> Iterator[str]:
    """Name the targets that an encoder which is added to an imported model will not learn."""
    origin, run = prepared.corpora.origin, prepared.run
    if not (origin and run.base) or run.action != "add-language":
        return
    trained = {task.direction for task in prepared.plan.tasks}
    trained |= {(task.source, task.target) for task in run.base.manifest.trained}
    sources = sorted({task.source for task in prepared.plan.tasks})
    pairs = ((source, code) for source in sources for code in origin.targets)
    if untrained := [pair for pair in pairs if origin.lacks_prompt(pair, trained)]:
        yield (
            f"{_names(untrained)} may come out in the wrong language, since this model's encoder "
            "chooses the target and learns only those that it has data for. Add such pairs; the "
            "model's own translations will do."
        )


def _unused_input_notes(prepared: PreparedRun) -> Iterator[str]:
    plan = prepared.plan
    unpaired = list(filter(prepared.corpora.has_unpaired, prepared.run.config.languages))
    if unpaired and all(task.kind == "supervised" for task in plan.tasks):
        yield (
            f"The monolingual text in {listed(unpaired)} only helps to build vocabularies. To "
            "train on it, set train.autoencode, train.back_translate_every or train.bridge."
        )
    denoises = any(task.kind == "denoise" for task in plan.tasks)
    if (
        "train.denoise_share" in prepared.run.given
        and prepared.curriculum.bridge == "pivot"
        and not denoises
    ):
        yield "train.denoise_share has no effect, since this pivot phase needs no denoising."
    if plan.settings.alignment and not any(map(plan.needs.teacher, plan.tasks)):
        yield "train.alignment has no effect, since no target language has an encoder."


def _length_notes(prepared: PreparedRun) -> Iterator[str]:
    run = prepared.run
    fitted = [f"{key}={value:g}" for key, value in run.scaled.items() if key not in run.given]
    if fitted:
        yield f"Chosen for the size of this data: {' and '.join(fitted)}."
    if prepared.run.lengthened_at:
        yield _longer_run_note(prepared, prepared.run.lengthened_at)
    scheduled = set(prepared.plan.scheduled)
    if left_out := [task.name for task in prepared.plan.tasks if task not in scheduled]:
        if run.ended_from:
            yield f"The run ends before it has trained {listed(left_out)}."
        else:
            yield f"The run is too short to train {listed(left_out)} at all. Raise train.steps."


def _validation_notes(prepared: PreparedRun) -> Iterator[str]:
    if prepared.plan.valid:
        return
    if prepared.run.action == "finetune" and not prepared.test.rows:
        yield "Give data.test or data.valid to see the scores before and after."
    yield "There is no data.valid, so the last step's weights become the model."


def _longer_run_note(prepared: PreparedRun, saved: int) -> str:
    """Say what becomes of the learning rate and the model in a run that is made longer."""
    train, rewarm = prepared.plan.settings, prepared.plan.rewarm

    def rate(step: int) -> float:
        return learning_rate(train, step - 1, rewarm)

    stride = 1 + (train.steps - saved) // _RATES_TRIED
    peak = max(range(saved, train.steps + 1, stride), key=rate)
    course = [f"rises to {rate(peak):.2g} by step {peak:,}"] if rate(peak) > rate(saved) else []
    last = rate(train.steps)
    course.append(f"falls to {last:.2g} at the end" if last < rate(peak) else "stays there")
    note = (
        f"The run goes on from step {saved:,} to {train.steps:,}. Its learning rate is "
        f"{rate(saved):.2g}, and {', and then '.join(course)}."
    )
    if not RunFolder(prepared.run.folder).model.exists():
        return note
    phase = prepared.plan.schedule.phases[-1]
    if phase.name == "pivot" and saved <= phase.start:
        return f"{note} The present model is from before the pivot phase, and {_MODEL_MOVES}."
    if prepared.plan.valid:
        return f"{note} The present model stays, unless the new one validates better."
    return f"{note} With no data.valid to compare them on, the present model {_MODEL_MOVES}."


def garbled_notes(run: RunConfig) -> list[str]:
    """Return warnings about corpora that seem to be read in the wrong encoding.

    A few garbled lines raise no error. So this reads the start of each corpus that names an
    encoding, in the config or, as XML does, in the file.
    """
    notes = []
    for role in CORPUS_LISTS:
        for corpus in getattr(run.config.data, role):
            if corpus.encoding != "utf-8" or _DECLARES_ENCODING.search(corpus.path):
                reader = run.reader(corpus, role)
                rows = list(islice(reader.rows(reader.reading()), _ROWS_READ))
                for code in reader.wanted:
                    problems = garbled([row[code][0] for row in rows if code in row])
                    notes += [f"{corpus.path}: the {code} text {problem}" for problem in problems]
    return notes


def dropped_notes(prepared: PreparedRun) -> list[str]:
    """Return a line for each language pair whose filters drop sentences, up to a screenful."""
    # Both directions of a pair drop the same rows, so only the first is reported.
    pairs = {frozenset(d): (d, parts) for d, parts in reversed(prepared.curriculum.parts.items())}
    notes = [
        f"{direction_name(direction)}: kept {sum(part.size for part in parts):,} pairs, "
        f"dropped {lost}."
        for direction, parts in reversed(pairs.values())
        if (lost := describe_dropped(parts))
    ]
    if more := len(notes[_MOST_LISTED:]):
        rest = f"{more:,} more pairs of languages lose sentences; `raymt plan --json` lists them."
        return [*notes[:_MOST_LISTED], rest]
    return notes


def _names(directions: Iterable[Direction]) -> str:
    return listed(map(direction_name, directions))
