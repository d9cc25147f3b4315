"""chrF and kept placeholders on real software messages, with and without protection.

The messages are a seeded sample of the single-line entries of a gettext catalogue that have a
placeholder. The catalogue's own translations are the references. Each is translated as a line of
plain text, and as a c-format entry of a PO file, where the model sees a tag for each directive.
"""

import json
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sacrebleu import corpus_chrf

import raymt
from benchmarks import report
from raymt.data.readers.gettext import po_entries

# Independent of raymt's own patterns, so that their faults count as lost placeholders.
PLACEHOLDER = re.compile(r"%(?:\d+\$)?[-+#0]*[\d*]*(?:\.[\d*]+)?(?:ll|[lhz])?[sdiuxXcfo]")
MAX_LENGTH = 120  # characters; longer entries have several lines, which the reader joins


def sample_messages(catalogue: str, target: str, count: int, seed: int) -> list[tuple[str, str]]:
    """Return `count` pairs of a message with a placeholder and its reference translation."""
    references = {row["en"]: row[target] for row in raymt.read_corpus(catalogue, ("en", target))}
    eligible = sorted(
        (source, reference)
        for source, reference in references.items()
        if PLACEHOLDER.search(source) and len(source) <= MAX_LENGTH and source.count(" ") > 1
    )
    if len(eligible) < count:
        raise SystemExit(f"{catalogue} has only {len(eligible)} such messages. Lower --messages.")
    return random.Random(seed).sample(eligible, count)


def translate_as_po(
    translator: raymt.Translator, sources: Sequence[str], target: str, **options: Any
) -> list[str]:
    entries = (
        f'#, c-format\nmsgid {json.dumps(s, ensure_ascii=False)}\nmsgstr ""\n' for s in sources
    )
    output = translator.translate_document("\n".join(entries), "en", target, "po", **options)
    parsed = po_entries(output.split("\n"), "The output")
    return [entry.targets[0] for entry in parsed if not entry.is_header]


def score_outputs(pairs: Sequence[tuple[str, str]], outputs: Sequence[str]) -> dict[str, Any]:
    """Return chrF, and how many messages have exactly their source's placeholders."""
    sources, references = zip(*pairs, strict=True)
    return {
        "chrf": round(corpus_chrf(outputs, [references]).score, 1),
        "messages_with_all_placeholders": sum(
            Counter(PLACEHOLDER.findall(source)) == Counter(PLACEHOLDER.findall(output))
            for source, output in zip(sources, outputs, strict=True)
        ),
    }


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--source", default="google-t5/t5-small", help="a public model to import")
    parser.add_argument("--model", help="a raymt model, instead of --source")
    parser.add_argument("--catalogue", default="/usr/share/locale/de/LC_MESSAGES/git.mo")
    parser.add_argument("--target", default="de")
    parser.add_argument("--messages", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    pairs = sample_messages(options.catalogue, options.target, options.messages, options.seed)
    sources, rows = [source for source, _ in pairs], {}
    with tempfile.TemporaryDirectory() as directory:
        model = options.model or raymt.import_model(options.source, Path(directory, "model"))
        translator = raymt.Translator(model, device="cpu")
        for file_format, protect in (("text", "none"), ("text", "auto"), ("po", "auto")):
            start, translator.repaired_lines = time.process_time(), 0
            keywords: dict[str, Any] = {"protect": protect}
            if file_format == "po":
                outputs = translate_as_po(translator, sources, options.target, **keywords)
            else:
                outputs = translator.translate(sources, "en", options.target, **keywords)
            rows[f"{file_format}_protect_{protect}"] = score_outputs(pairs, outputs) | {
                "repaired": translator.repaired_lines,
                "cpu_seconds": round(time.process_time() - start),
            }
    result = {"catalogue": options.catalogue, "messages": len(pairs), **rows}
    report.publish("software_messages", result, [], options.output)


if __name__ == "__main__":
    main()
