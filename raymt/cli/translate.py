"""`raymt translate`, for lines of text and for documents."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import raymt
from raymt.cli.line_options import LineOptions, report_problems
from raymt.cli.options import (
    Beam,
    Device,
    Domain,
    Encoding,
    Glossary,
    LengthPenalty,
    ModelOrExport,
    NoRepeat,
    Patterns,
    Protect,
    Source,
    Split,
    Target,
)
from raymt.errors import RaymtError, suggest

log = logging.getLogger(__name__)

_WAIT = 30.0  # seconds, as cluster.wait is in training
# Suffixes of structured formats that translating line by line would corrupt.
_UNSUPPORTED_SUFFIXES = frozenset(
    "adoc arb ass csv doc docx epub ftl ini ipynb json json5 jsonc jsonl mdx mo mqxliff ndjson odp "
    "ods odt parquet pdf php plist ppt pptx properties resx rst rtf sdlxliff sgm sgml ssa strings "
    "stringsdict svg tbx tex tmx toml ts tsv ttml vtt xcstrings xls xlsx xml yaml yml".split()
)


def translate(
    model: ModelOrExport,
    source: Source,
    target: Target,
    via: Annotated[str | None, typer.Option(help="Pivot through this language.")] = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    no_repeat: NoRepeat = None,
    split: Split = "auto",
    protect: Protect = "auto",
    glossary: Glossary = None,
    pattern: Patterns = None,
    domain: Domain = None,
    file_format: Annotated[
        str,
        typer.Option(
            "--format", help="text, html, markdown, po, xliff or srt. auto uses the file's suffix."
        ),
    ] = "auto",
    n_best: Annotated[
        int | None, typer.Option(help="Print up to this many translations, as JSON with scores.")
    ] = None,
    input_file: Annotated[
        Path | None,
        typer.Option("-i", "--input", help="The file to translate; by default standard input."),
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="The file to write; by default standard output."),
    ] = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    workers: Annotated[
        int | None,
        typer.Option(help="Spread the lines over this many Ray workers. With -o, it can resume."),
    ] = None,
    wait: Annotated[
        float, typer.Option(help="Seconds to wait for a cluster to have room for the workers.")
    ] = _WAIT,
) -> None:
    """Translate text line for line, or the text of a document."""
    if file_format == "auto":
        file_format = _detect_format(input_file, output_file, (source, target))
    _check_format(file_format, n_best, workers)
    _check_output(file_format, output_file)
    keywords: dict[str, Any] = {"via": via, "beam": beam, "split": split, "domain": domain}
    keywords |= {"length_penalty": length_penalty, "no_repeat": no_repeat}
    keywords |= {"protect": protect, "glossary": glossary, "patterns": pattern or ()}
    options, files = LineOptions(source, target, n_best, keywords), (input_file, output_file)
    if via in (source, target):
        log.warning("--via has no effect, since %s is the source or the target.", via)
    if length_penalty is not None and beam == 1 and n_best is None:
        log.warning("--length-penalty has no effect, since a beam of 1 compares no outputs.")
    if wait != _WAIT and workers is None:
        log.warning("--wait has no effect without --workers.")

    if workers is not None:
        from raymt.cli.parallel.driver import Workers, translate_on_workers

        wanted = Workers(workers, device, wait)
        repaired = translate_on_workers(str(model), options, files, encoding, wanted)
    else:
        translator = raymt.Translator(model, device=device)
        options.translate(translator, [])  # checks the options before waiting for input
        if file_format == "text":
            _map_text(translator, options, files, encoding)
        else:
            _map_document(translator, options, files, encoding, file_format)
        repaired = translator.repaired_lines
    if repaired:
        log.info(
            "%s %s needed repair to keep placeholders, tags, numbers, terms or letters.",
            f"{repaired:,}",
            "line(s)" if file_format == "text" else "segment(s)",
        )


def _map_text(
    translator: "raymt.Translator",
    options: LineOptions,
    files: tuple[Path | None, Path | None],
    encoding: str,
) -> None:
    """Translate line by line, and report the number of each line that needs review."""
    from raymt.cli.streams import map_lines

    line_count = 0

    def translate_group(lines: list[str]) -> list[str]:
        nonlocal line_count
        outputs = options.translate(translator, lines)
        report_problems(translator, line_count)
        line_count += len(lines)
        return outputs

    map_lines(translate_group, *files, encoding)


def _map_document(
    translator: "raymt.Translator",
    options: LineOptions,
    files: tuple[Path | None, Path | None],
    encoding: str,
    file_format: str,
) -> None:
    """Read the whole input, and write its translation only once that is complete."""
    from raymt.cli.streams import opened_input, replaced_file, writing
    from raymt.data.source import Source as File
    from raymt.data.source import unpacked
    from raymt.inference.documents.formats import FORMATS, decode_document, translate_document
    from raymt.inference.documents.job import Job

    is_bilingual = FORMATS[file_format].is_bilingual
    with opened_input(*files, allow_in_place=is_bilingual) as (reader, name):
        output_path = replaced_file(files[1]) if is_bilingual else None
        previous = _read_if_exists(output_path)
        document = decode_document(unpacked(reader, name), name, file_format, encoding)
    if output_path and previous.strip() and not (files[0] and _is_same(files[0], output_path)):
        output_name = str(files[1])
        existing = decode_document(File(output_path).blocks(), output_name, file_format, "utf-8")
        document = _merge_documents(existing, output_name, document, name, file_format)
        name = output_name
    with writing(files[1]) as writer:
        translate_lines = partial(options.translate, translator)
        job = Job(
            name, options.source, options.target, translate_lines, lambda: translator.problems
        )
        writer.write(translate_document(document, file_format, job))
        if _read_if_exists(output_path) != previous:
            raise RaymtError(
                f"{files[1]} was modified during the translation, and has not been overwritten. "
                "Repeat the command."
            )


def _read_if_exists(path: Path | None) -> bytes:
    return path.read_bytes() if path and path.exists() else b""


def _is_same(input_path: Path, output_path: Path) -> bool:
    return input_path.exists() and input_path.samefile(output_path)


def _merge_documents(
    existing: str, output_name: str, document: str, input_name: str, file_format: str
) -> str:
    """Return the document to translate, which has every translation of the existing output."""
    from raymt.inference.documents.updating import merge_po
    from raymt.inference.documents.xliff import count_lost_targets

    if file_format == "po":
        return merge_po(existing, output_name, document, input_name)
    if lost_count := count_lost_targets(existing, output_name, document, input_name):
        raise RaymtError(
            f"{output_name} has {lost_count:,} translation(s) that {input_name} lacks, which "
            f"would be overwritten. Update it in place with -i {output_name} -o {output_name}, or "
            "give another output file."
        )
    return document


def _check_output(file_format: str, output_file: Path | None) -> None:
    """Refuse to overwrite a PO or XLIFF file with output in another format."""
    from raymt.cli.streams import replaced_file
    from raymt.inference.documents.formats import FORMATS, format_for

    path = replaced_file(output_file)
    if not (path and path.exists() and path.stat().st_size):
        return
    existing_format = format_for(path.suffix[1:].lower())
    if existing_format and existing_format != file_format and FORMATS[existing_format].is_bilingual:
        raise RaymtError(
            f"{output_file} is an existing {existing_format} file, and output in the format "
            f"{file_format} would overwrite its translations. Give another output file."
        )


def _detect_format(
    input_file: Path | None, output_file: Path | None, direction: tuple[str, str]
) -> str:
    """Return the format of the input's suffix, or for standard input that of the output's."""
    from raymt.data.source import Source as File
    from raymt.inference.documents.formats import FORMATS, format_for

    def get_suffix(path: Path | None) -> str:
        suffix = File(path).suffix if path and "." in File(path).name else ""
        return "" if suffix in map(str.lower, direction) else suffix  # train.ts is Tsonga

    if input_file is None or str(input_file) in ("-", "/dev/stdin"):
        return format_for(get_suffix(output_file)) or "text"
    if (suffix := get_suffix(input_file)) in _UNSUPPORTED_SUFFIXES:
        raise RaymtError(
            f"raymt cannot write .{suffix} files, and translating {input_file} line by line would "
            f"corrupt its syntax. Convert it to one of {', '.join(FORMATS)}, or give --format text "
            "if it is plain text."
        )
    return format_for(suffix) or "text"


def _check_format(name: str, n_best: int | None, workers: int | None) -> None:
    """Refuse an unknown format, and options that apply only to plain text."""
    from raymt.inference.documents.formats import FORMATS

    if name not in (known := ["auto", "text", *FORMATS]):
        raise RaymtError(f"Unknown --format '{name}'. {suggest(name, known)}")
    if name != "text" and n_best is not None:
        raise RaymtError(
            f"A document ({name}) has one translation. Leave out --n-best, or give --format text."
        )
    if name != "text" and workers is not None:
        raise RaymtError(
            "--workers spreads lines of text, and a document is translated whole. Leave out "
            f"--workers, or give --format text if the input is not {name}."
        )
