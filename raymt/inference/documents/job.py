"""Translate a document's passages, and keep their markup whatever the model writes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raymt.data.readers.language_codes import is_language, match, primary_code
from raymt.errors import RaymtError
from raymt.inference.documents.segments import (
    Passage,
    Piece,
    Segment,
    as_text,
    collapse_spaces,
    cut,
    has_letters,
    joined,
)
from raymt.inference.lines import Problem
from raymt.messages import with_progress

_GROUP = 1000  # segments that are translated in one call


class Edit(NamedTuple):
    """Text that replaces a range of a document's characters."""

    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Job:
    """The translation of one document."""

    name: str  # how messages name the document
    source: str
    target: str
    translate_lines: Callable[[list[str]], list[str]]
    # Returns the problems of the latest call of `translate_lines`, by the index of the line.
    get_line_problems: Callable[[], Mapping[int, Problem]] = dict
    # The passages that need review, by their offset in the document.
    problems: dict[int, Problem] = field(default_factory=dict)

    def translate(
        self,
        passages: Sequence[Passage],
        offsets: Sequence[int],
        is_valid: Callable[[int, Passage], bool] = lambda _index, _pieces: True,
    ) -> list[Passage | None]:
        """Return each passage's translation, or None where that is the passage itself.

        A segment whose tags come back wrong is translated again in parts, between its codes. So is
        a passage that fails the format's own check, `is_valid`. If it fails again, it is left as
        it was. Each such passage is recorded in `problems`, under its entry in `offsets`.
        """
        cuts = [list(cut(passage)) for passage in passages]
        segments = [[part for part in parts if isinstance(part, Segment)] for parts in cuts]
        line_problems: dict[str, Problem] = {}
        outputs = self._outputs((one.line for own in segments for one in own), line_problems)
        done = {one: one.restored(outputs[one.line]) for own in segments for one in own}

        def assembled(index: int) -> Passage | None:
            if all(done[segment] is segment.pieces for segment in segments[index]):
                return None
            parts = (done[p] or () if isinstance(p, Segment) else [p] for p in cuts[index])
            return joined(piece for pieces in parts for piece in pieces)

        def fails(index: int) -> bool:
            return (pieces := assembled(index)) is not None and not is_valid(index, pieces)

        retried = {}
        for index, own in enumerate(segments):
            if wrong := [one for one in own if done[one] is None] or (fails(index) and own):
                retried[index] = wrong
        done |= self._in_parts([segment for wrong in retried.values() for segment in wrong])
        left = set(filter(fails, retried))
        for index, (offset, own) in enumerate(zip(offsets, segments, strict=True)):
            found = {line_problems[one.line] for one in own if one.line in line_problems}
            if index in left or ("untranslated" in found and index not in retried):
                self.problems[offset] = "untranslated"
            elif found or index in retried:
                self.problems.setdefault(offset, "repaired")
        return [None if index in left else assembled(index) for index in range(len(passages))]

    def needs_label(self, declared: str, has_translations: bool) -> bool:
        """Return whether a bilingual file does not yet name the target as its language.

        It is an error if the file holds translations into another language.
        """
        declared = declared.partition("@")[0].partition(".")[0]
        if primary_code(declared) == primary_code(self.target) or match(
            [declared], [self.target], {}
        ):
            return False
        if has_translations and is_language(declared):
            raise RaymtError(
                f"{self.name} has translations into {declared}, so it cannot take any into "
                f"{self.target}. Translate into {declared}, or give the untranslated template."
            )
        return True

    def _outputs(self, lines: Iterable[str], problems: dict[str, Problem]) -> dict[str, str]:
        """Return the model's output for each different line, and add to `problems`."""
        unique = list(dict.fromkeys(lines))
        groups = (unique[start : start + _GROUP] for start in range(0, len(unique), _GROUP))
        outputs: dict[str, str] = {}
        for group in with_progress(groups, f"Translated %s of {len(unique):,} segments", len):
            outputs.update(zip(group, self.translate_lines(group), strict=True))
            problems.update((group[index], own) for index, own in self.get_line_problems().items())
        return outputs

    def _in_parts(self, segments: Sequence[Segment]) -> dict[Segment, Passage | None]:
        """Translate each text between two codes on its own. The codes stay where they are."""
        texts = (str(piece) for one in segments for piece in one.pieces if has_letters(piece))
        lines = {text: collapse_spaces(text) for text in texts}
        outputs = self._outputs(lines.values(), {})

        def translated(piece: Piece) -> Piece:
            if isinstance(piece, str) and piece in lines:
                return piece.replace(piece.strip(), as_text(outputs[lines[piece]]) or lines[piece])
            return piece

        return {segment: list(map(translated, segment.pieces)) for segment in segments}
