"""Fill in the untranslated entries of a gettext PO file or template, and mark them as fuzzy."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from raymt.data.readers.gettext import MOST_FORMS, Entry, header_of, plural_rule, po_entries
from raymt.data.readers.language_codes import primary_code
from raymt.inference.documents.job import Edit, Job
from raymt.inference.documents.messages import Message, accelerator_markers

_NOT_TEXT = ("translator-credits", "translator_credits")  # translators put their names there
_COUNTS = range(200)  # enough to meet every plural form but those of millions


def edits(text: str, job: Job) -> Iterator[Edit]:
    file = _File(text)
    everything = po_entries(file.lines, job.name)
    header = header_of(everything)
    entries = [entry for entry in everything if not entry.is_header]
    fields = _new_fields(header, entries, job)
    declared = header | {name.lower(): value for name, value in fields.items()}
    rule, count = plural_rule(declared) or (lambda n: int(n != 1)), _form_count(declared) or 2
    markers = accelerator_markers(
        (entry.sources[0] for entry in entries), header.get("x-accelerator-marker", "")
    )
    wanted: list[tuple[Entry, list[Message | str]]] = []  # each form's source, or its old text
    for entry in entries:
        if entry.sources[0] and entry.sources[0] not in _NOT_TEXT:
            messages = [Message(source, file.flags(entry), markers) for source in entry.sources]
            sources = _sources_of_forms(messages, rule, count) if messages[1:] else messages
            forms = [entry.target(form) or source for form, source in enumerate(sources)]
            if any(isinstance(form, Message) for form in forms):
                wanted.append((entry, [*forms, *filter(None, entry.targets[len(forms) :])]))
    messages = [form for _, forms in wanted for form in forms if isinstance(form, Message)]
    offsets = [file.get_offset(e) for e, forms in wanted for f in forms if isinstance(f, Message)]
    done = iter(job.translate([message.pieces for message in messages], offsets))
    for entry, forms in wanted:
        targets = [form if isinstance(form, str) else form.written(next(done)) for form in forms]
        yield file.with_targets(entry, targets)
        if "fuzzy" not in file.flags(entry):
            yield file.with_fuzzy(entry)
    if not wanted:  # then only a wrong charset is mended
        is_recoded = "content-type" in header and "CHARSET" not in header["content-type"]
        fields = {k: v for k, v in fields.items() if k == "Content-Type" and is_recoded}
    if fields:
        yield file.with_fields(next((e for e in everything if e.is_header), None), fields)


def _form_count(header: Mapping[str, str]) -> int | None:
    found = re.search(r"nplurals\s*=\s*(\d\d?)\b", header.get("plural-forms", ""))
    return int(found[1]) if found and 0 < int(found[1]) <= MOST_FORMS else None


def _new_fields(header: Mapping[str, str], entries: Sequence[Entry], job: Job) -> dict[str, str]:
    """Return the header's fields that have to be set, as they do in a template."""
    fields, declared = {}, header.get("language", "")
    if job.needs_label(declared, any(any(entry.targets) for entry in entries)):
        fields["Language"] = job.target.replace("-", "_")
    if not re.search(r"charset=utf-8\b", header.get("content-type", ""), re.IGNORECASE):
        fields["Content-Type"] = "text/plain; charset=UTF-8"
    # The rule in a template is that of the source's language, if it has one at all.
    is_template = "Language" in fields and not any(any(entry.targets) for entry in entries)
    if (is_template or not (plural_rule(header) and _form_count(header))) and (
        "plural-forms" in header or any(entry.sources[1:] for entry in entries)
    ):
        fields["Plural-Forms"] = _plural_forms(job.target)
    return fields


def _plural_forms(language: str) -> str:
    """Return the Plural-Forms of a language from Babel's table, or else those of English."""
    from babel.messages.plurals import DEFAULT_PLURAL, PLURALS

    known = PLURALS.get(language.replace("-", "_")) or PLURALS.get(primary_code(language))
    forms = "nplurals={}; plural={};".format(*known or DEFAULT_PLURAL)
    # The table gives French and its kin a form for millions, which gettext's catalogues lack.
    rule = plural_rule({"plural-forms": forms})
    if rule and "1000000" in forms and len(set(map(rule, _COUNTS))) == 2:
        return f"nplurals=2; plural=(n {'>' if rule(0) == rule(1) else '!='} 1);"
    return forms


def _sources_of_forms(
    messages: Sequence[Message], rule: Callable[[int], int], count: int
) -> list[Message]:
    """Return the source of each plural form: msgid for the form of 1, and else msgid_plural.

    A form that also serves 21 and 31 needs the plural's directives, which "One file" lacks.
    """
    one, several = messages
    if one.directives != several.directives and sum(rule(n) == rule(1) for n in _COUNTS) > 2:
        one = several
    return [one if form == rule(1) and count > 1 else several for form in range(count)]


class _File:
    """The lines of a valid PO file, and the edits that change one entry."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self._starts = list(accumulate((len(line) + 1 for line in self.lines), initial=0))

    def get_offset(self, entry: Entry) -> int:
        return self._starts[entry.line]

    def flags(self, entry: Entry) -> list[str]:
        lines = (self.lines[number].strip() for number in self._above(entry))
        return [f.strip() for line in lines if line.startswith("#,") for f in line[2:].split(",")]

    def with_fuzzy(self, entry: Entry) -> Edit:
        """Add the flag to the entry's flags, or else put it after the entry's comments."""
        top = entry.line
        for number in self._above(entry):
            line = self.lines[number]
            if line.strip().startswith("#,"):
                place = self._starts[number] + line.index(",")
                return Edit(place, place, ", fuzzy")
            if line.strip().startswith(("msgctxt", "#|")):
                top = number
        return Edit(self._starts[top], self._starts[top], "#, fuzzy\n")

    def with_targets(self, entry: Entry, targets: Sequence[str]) -> Edit:
        first = last = next(n for n in range(entry.line, len(self.lines)) if self._is(n, "msgstr"))
        for number in range(first, len(self.lines)):
            if self._is(number, "msgstr", '"'):
                last = number
            elif self.lines[number].strip():
                break
        keys = [f"msgstr[{n}]" for n in range(len(targets))] if entry.sources[1:] else ["msgstr"]
        lines = (f"{key} {_quoted(text)}" for key, text in zip(keys, targets, strict=True))
        return Edit(self._starts[first], self._starts[last + 1] - 1, "\n".join(lines))

    def with_fields(self, header: Entry | None, fields: Mapping[str, str]) -> Edit:
        """Set fields of the header, which is added if the file has none."""
        text = header.targets[0].removesuffix("\n") if header else ""
        lines = text.split("\n") if text else []
        for name, value in fields.items():
            names = [line.partition(":")[0].strip().lower() for line in lines]
            place = names.index(name.lower()) if name.lower() in names else len(lines)
            lines[place : place + 1] = [f"{name}: {value}"]
        text = "".join(f"{line}\n" for line in lines)
        if header:
            return self.with_targets(header, [text])
        return Edit(0, 0, f'msgid ""\nmsgstr {_quoted(text)}\n\n')

    def _is(self, number: int, *starts: str) -> bool:
        return self.lines[number].lstrip().startswith(starts)

    def _above(self, entry: Entry) -> list[int]:
        """Return the numbers of the entry's lines above its msgid, from the bottom up."""
        numbers = []
        for number in range(entry.line - 1, -1, -1):
            if self._is(number, "msgstr", "#~"):
                break
            numbers.append(number)
        return numbers


def _quoted(text: str) -> str:
    """Return a string as a PO file spells it, with a line of the file for each of its own."""
    from babel.messages.pofile import escape

    lines = [escape(line) for line in re.findall("[^\n]*\n|[^\n]+", text)]
    quoted = "\n".join(['""', *lines] if len(lines) != 1 else lines)
    return re.sub("[\x00-\x09\x0b-\x1f]", lambda found: f"\\{ord(found[0]):03o}", quoted)
