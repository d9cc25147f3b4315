"""Find the files that a corpus's path names, through `{lang}`, `*` and zip archives."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from raymt.buckets import transfers
from raymt.buckets.uris import is_uri, mirror, uri_of
from raymt.config.schema import Corpus
from raymt.data import versions
from raymt.data.readers.language_codes import match, usual_script
from raymt.data.source import Source
from raymt.errors import RaymtError
from raymt.files import require_local

log = logging.getLogger(__name__)

_BESIDE_THE_DATA = re.compile(r"(readme|licen[sc]e|info)(\..*)?|.*\.(ids|scores|md)", re.IGNORECASE)
_MOST_MISSING = 50  # languages; a corpus that lacks more, as beside NLLB, was not meant to have all
_CURE = "Check the corpus's path, its languages and data.root."


def full_path(path: str, root: str | None) -> str:
    """Return a corpus's path with `~` expanded, inside `root` unless it is absolute.

    A URI becomes its path in the bucket's mirror.
    """
    if not is_uri(path):
        require_local(path)
        path = os.path.join(root or "", os.path.expanduser(path))
    return str(mirror(path)) if is_uri(path) else path


def find_sides(
    pattern: str,
    corpus: Corpus,
    languages: Sequence[str],
    least: int,
    version: int = versions.NEWEST,
) -> dict[str, Source]:
    """Return the file of each language that has one, for a path with `{lang}`.

    It is an error if fewer than `least` languages have a file, or if one has several.
    """
    paths = {code: pattern.replace("{lang}", corpus.codes.get(code, code)) for code in languages}
    sides = {}
    for code, path in paths.items():
        # WMT names one side -src and the other -ref.
        twins = (
            re.sub(r"-(src|ref)(\.[^/]*\.sgm)", rf"-{role}\2", path) for role in ("src", "ref")
        )
        found = next(filter(None, map(matching_files, (path, *twins))), [])
        found = [inner for source in found for inner in _data_in(source)]
        if found[1:]:
            raise _several(path, found)
        if found:
            sides[code] = found[0]
    if len(sides) < len(paths) and version > versions.FIRST:
        sides = _under_other_codes(pattern, corpus, languages) | sides
        sides = {code: sides[code] for code in paths if code in sides}
    missing = [path for code, path in paths.items() if code not in sides]
    if len(sides) < least:
        # The other side, or the same name with a suffix such as .gz, shows what is wrong.
        present = [file for path in missing[:1] for file in matching_files(f"{path}.*", False)]
        present += sides.values()
        example = f" One of the files there is {present[0]}." if present else ""
        raise RaymtError(f"Cannot find {', '.join(missing[:4])}. {_CURE}{example}")
    if missing and least > 1 and len(missing) <= _MOST_MISSING:
        log.warning("There is no %s, so that corpus covers only %s.", missing[0], ", ".join(sides))
    return sides


def _under_other_codes(pattern: str, corpus: Corpus, languages: Sequence[str]) -> dict[str, Source]:
    """Return the files whose names spell a language differently, as FLORES's eng_Latn.dev does."""
    shape = path_regex(pattern, lang=r"[\w-]+")
    files: dict[str, list[Source]] = {}
    for source in matching_files(pattern.replace("{lang}", "*"), fetch=False):
        if named := re.fullmatch(shape, os.path.normpath(str(source))):
            files.setdefault(named["lang"], []).append(source)
    sides = {}
    for code, labels in match(list(files), languages, corpus.codes).items():
        if corpus.codes.get(code, code) not in labels:
            usual = [label for label in labels if usual_script(label) == usual_script(code)]
            candidates = [source for label in usual or labels for source in files[label]]
            transfers.side_by_side(transfers.fetch, (source.path for source in candidates))
            found = [inner for source in candidates for inner in _data_in(source)]
            if found[1:]:
                raise RaymtError(
                    f"The {code} side of {pattern} could be {found[0]} or {found[1]}. Choose one "
                    f"in the corpus's `codes` (or --codes), as in {code}={labels[0]}."
                )
            if found and labels[1:]:
                log.info("Reading %s as %s", found[0], code)
            if found:
                sides[code] = found[0]
    return sides


def find_whole(
    pattern: str, corpus: Corpus, languages: Sequence[str], version: int
) -> dict[str, Source] | list[Source]:
    """Return the files of a path with no `{lang}`.

    For an OPUS archive this is each language's member, by language. Otherwise it is a list of
    shards, each of which holds all the languages.
    """
    found = matching_files(pattern)
    if not found:
        cure = _CURE
        if glob.glob(f"{glob.escape(pattern)}.*") or os.path.isdir(pattern):
            cure = "For line-aligned files, put {lang} where the language's code stands."
        raise RaymtError(f"Cannot find the file {pattern}. {cure}")
    members = found[0].members() if len(found) == 1 else None
    if members and found[0].suffix != "xlsx":
        labels = {member: member.name.removesuffix(".txt").rpartition(".")[2] for member in members}
        fitting = match(list(labels.values()), languages, corpus.codes, version)
        sides = {code: [m for m in members if labels[m] in own] for code, own in fitting.items()}
        for code, candidates in sides.items():
            if candidates[1:]:
                raise _several(f"The {code} side of {pattern}", candidates)
        if len(sides) >= (len(corpus.languages) or 2):
            return {code: candidates[0] for code, candidates in sides.items()}
        if len(inside := _data_in(found[0])) != 1:
            names = ", ".join(str(member.member) for member in (inside or members)[:6])
            raise RaymtError(
                f"{pattern} has no file for each of {', '.join(languages)}; it holds {names}. Set "
                f"the corpus's `codes`, or name the members, as in {pattern}/NAME.{{lang}}."
            )
    return [inner for source in found for inner in _data_in(source)]


def find_files(pattern: str) -> list[Source]:
    """Return the files that a path names, for data that is not a parallel corpus."""
    found = list(map(_data_in, matching_files(pattern)))
    for inside in found:
        if inside[1:]:
            raise RaymtError(f"{pattern} holds several files. Name one, as in {inside[0]}.")
    if not any(found):
        raise RaymtError(f"Cannot find the file {pattern}. Check the path.")
    return [source for inside in found for source in inside]


def matching_files(path: str, fetch: bool = True) -> list[Source]:
    """Return the files that match a path, which may continue inside a zip archive.

    `*` is the only wildcard, so that names may contain ? and [. Files in a bucket are downloaded,
    unless `fetch` is off because only their names are wanted.
    """
    if uri_of(path):
        files = transfers.matching(Path(path))
        transfers.side_by_side(transfers.fetch, files if fetch else ())
    elif os.path.isfile(path):
        return [Source(Path(path))]
    else:
        found = sorted(glob.glob(_only_stars(path))) if "*" in path else []
        files = [Path(file) for file in found if os.path.isfile(file)]
    if inside := re.fullmatch(r"(.*\.zip)/(.+)", path, re.IGNORECASE):
        archives = matching_files(inside[1])
        members = [member for archive in archives for member in archive.members() or ()]
        if archives:
            return [m for m in members if fnmatchcase(str(m.member), _only_stars(inside[2]))]
    return list(map(Source, files))


def path_regex(pattern: str, **placeholders: str) -> str:
    """Translate a path into a regular expression, given one for each placeholder such as `lang`.

    A placeholder becomes a group of its name, and must stand for the same text wherever it recurs.
    """
    shape = ".*?".join(map(re.escape, os.path.normpath(pattern).split("*")))
    for name, expression in placeholders.items():
        mark = re.escape(f"{{{name}}}")
        shape = shape.replace(mark, f"(?P<{name}>{expression})", 1).replace(mark, f"(?P={name})")
    return shape


def _only_stars(pattern: str) -> str:
    """Escape every glob character except `*`."""
    return "*".join(map(glob.escape, pattern.split("*")))


def _data_in(source: Source) -> list[Source]:
    """Return an archive's members other than READMEs and the like, or else the file itself."""
    members = None if source.suffix in ("xlsx", "ods") else source.members()
    if members is None:
        return [source]
    return [member for member in members if not _BESIDE_THE_DATA.fullmatch(member.name)]


def _several(what: str, found: Sequence[Source]) -> RaymtError:
    return RaymtError(
        f"{what} could be {' or '.join(map(str, found[:3]))}. Make the path name one file for each "
        "language; it may go on inside an archive, as in corpus.zip/train.{lang}."
    )
