"""Find a public model's languages, and the prompts with which it is told a direction."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from raymt.data.readers.language_codes import (
    is_language,
    primary_code,
    resolve_language,
    usual_script,
)
from raymt.data.vocabulary import Vocabulary
from raymt.errors import RaymtError
from raymt.importing.source import Source
from raymt.importing.tokenisers import Tokeniser

log = logging.getLogger(__name__)

_OPUS_CODES = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}  # labels that are not ISO 639
_TWO_WAY_TAG = re.compile(r"__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})")  # M2M-100's and NLLB's
_TARGET_TAG = re.compile(r">>(\w+)<<")  # Marian's
_TASK = re.compile(r"translation_(\w+?)_to_(\w+)")  # T5's


class Prompts(NamedTuple):
    """The fields of the same names in `Origin`."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    encoder_prompts: dict[str, list[int]]
    decoder_prompts: dict[str, list[int]]


def find_prompts(
    source: Source, tokeniser: Tokeniser, vocabulary: Vocabulary, wanted: Sequence[str]
) -> Prompts:
    """Return the model's directions under ordinary codes, or those among the `wanted` languages."""
    kind = source.config["model_type"]
    if kind == "m2m_100":
        tags = _tags(_TWO_WAY_TAG, tokeniser.ids, wanted)
        found = Prompts((*tags,), (*tags,), {f"{code}>*": tag for code, tag in tags.items()}, tags)
    elif kind == "marian":
        found = _of_marian(tokeniser, wanted)
    else:
        found = _of_t5(source.config, vocabulary, wanted)
    known = list(dict.fromkeys(found.sources + found.targets))
    if wanted[1:] and (missing := [code for code in wanted if code not in known]):
        raise RaymtError(
            f"{source.name} has no direction between {missing[0]} and the others in --languages. "
            "Leave that option out to import all of its languages, and to see their codes."
        )
    if len(known) < 2 or not (found.sources and found.targets):
        raise RaymtError(
            f"Cannot tell which directions of {source.name} to import. Give its source and its "
            "target languages, in that order, as in --languages en,de."
        )
    return found


def ordinary_codes(labels: Iterable[str], wanted: Sequence[str]) -> dict[str, str]:
    """Return the usual code of each of a model's labels, such as de for deu_Latn.

    A script stays only where it tells two labels apart. If some languages are `wanted`, the result
    has only those, as they are spelled there.
    """
    parts = {label: label.partition("_")[::2] for label in labels}
    names = {name for name, _ in parts.values()}
    meanings = Counter(map(primary_code, names))
    scripts = Counter(name for name, _ in parts.values())
    by_code: dict[str, str] = {}
    # Precedence for a short code: the label that is that code, then cmn_Hans, then cmn.
    for label in sorted(parts, key=lambda label: (len(label) > 2, "_" not in label)):
        name, script = parts[label]
        script = script.upper() if len(script) == 2 else script  # a region, as in pt_br
        # Twi and Akan, for one, would both be ak, and so keep their three letters.
        code = name if len(name) == 2 or meanings[primary_code(name)] > 1 else primary_code(name)
        is_usual = scripts[name] == 1 or script in ("", usual_script(code))
        if not is_usual or code in by_code:
            code = f"{code}-{script}" if script else name
        by_code.setdefault(_OPUS_CODES.get(label, code), label)
    by_label = {label: code for code, label in by_code.items()}
    if not wanted:
        return {label: by_label[label] for label in parts if label in by_label}
    chosen = {}
    for code in wanted:
        label = code if code in parts and code not in by_code else ""
        label = label or by_code.get(resolve_language(code, list(by_code)), "")
        label = label or _only_member(code, parts)
        # sr-Latn is not the model's srp_Cyrl.
        is_exact = code == label or not re.search("[-_]", code)
        if label and (
            is_exact or len(script := parts[label][1]) != 4 or script == usual_script(code)
        ):
            chosen[label] = code
    return chosen


def _only_member(code: str, labels: Iterable[str]) -> str:
    """Return the label of a macrolanguage's one member, such as pbt_Arab for ps, or else ""."""
    from langcodes.data_dicts import MACROLANGUAGES

    members = [own for own in labels if MACROLANGUAGES.get(own.partition("_")[0]) == code]
    return members[0] if len(members) == 1 else ""


def _tags(
    pattern: re.Pattern[str], ids: Mapping[str, int], wanted: Sequence[str]
) -> dict[str, list[int]]:
    """Return each language's tag, as a prompt."""
    found = (pattern.fullmatch(name) for name in ids)
    tags = {match[match.lastindex or 0]: ids[match[0]] for match in found if match}
    return {code: [tags[label]] for label, code in ordinary_codes(tags, wanted).items()}


def _of_marian(tokeniser: Tokeniser, wanted: Sequence[str]) -> Prompts:
    """A Marian model has tags if it has several targets. Its sources may be a whole family."""

    def log_override(key: str, codes: Sequence[str]) -> None:
        message = "The tokeniser's %s is %s. Importing it as %s, from --languages."
        log.warning(message, key, tokeniser.settings[key], ", ".join(codes))

    def named(key: str) -> list[str] | None:
        """Return the languages under a key, or None if it names a family or nothing."""
        labels = str(tokeniser.settings.get(key)).split("+")
        single = [label for label in labels if is_language(label) and label != "mul"]
        return list(ordinary_codes(single, wanted).values()) if single else None

    tags, sources = _tags(_TARGET_TAG, tokeniser.ids, wanted), named("source_lang")
    # A fine-tune inherits its base's languages, so `wanted` overrides those that it does not list.
    others = [code for code in wanted if code not in (sources or ())] if len(wanted) > 1 else []
    if not any(map(_TARGET_TAG.fullmatch, tokeniser.ids)):
        targets = named("target_lang")
        if targets == [] and others:
            targets = others[-1:]
            log_override("target_lang", targets)
        tags = {code: [] for code in (wanted[-1:] if targets is None else targets[:1])}
    if sources == [] and (sources := [code for code in others if code not in tags]):
        log_override("source_lang", sources)
    if sources is None:
        sources = [code for code in wanted if [code] != list(tags)]
    return Prompts((*sources,), (*tags,), {f"*>{code}": tag for code, tag in tags.items()}, {})


def _of_t5(config: Mapping[str, Any], vocabulary: Vocabulary, wanted: Sequence[str]) -> Prompts:
    """T5's config lists its prompts. Without them, the usual one is made for `wanted`."""
    tasks = (config.get("task_specific_params") or {}).items()
    texts = {m.groups(): own.get("prefix") or "" for k, own in tasks if (m := _TASK.fullmatch(k))}
    if not texts and wanted and all(map(is_language, wanted)):
        import langcodes

        source, *names = (langcodes.get(primary_code(code)).display_name() for code in wanted)
        usual = (f"translate {source} to {name}: " for name in names)
        texts = {(wanted[0], code): text for code, text in zip(wanted[1:], usual, strict=True)}
    codes = ordinary_codes(dict.fromkeys(label for pair in texts for label in pair), wanted)
    kept = {(codes[a], codes[b]): text for (a, b), text in texts.items() if {a, b} <= codes.keys()}
    sources, targets = (tuple(dict.fromkeys(pair[side] for pair in kept)) for side in (0, 1))
    prompts = {">".join(pair): vocabulary.encode([text])[0] for pair, text in kept.items()}
    return Prompts(sources, targets, prompts, {})
