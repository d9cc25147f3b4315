"""Score a model on LibreOffice's text: python score.py RUN [DATA]

DATA is the folder that prepare.py wrote, by default runs/libreoffice-data. This prints the scores
on the test set. It then translates the PO templates, and exits with 1 if msgfmt refuses any.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import raymt

FIELDS = ("lines", "bleu", "chrf", "spans_kept", "numbers_kept", "repaired_lines")
# Without --use-fuzzy, msgfmt would skip every new entry.
MSGFMT = ("msgfmt", "--check-format", "--use-fuzzy", "--output-file=-", "-")


def show_scores(run: str, folder: Path) -> None:
    print("| direction |", " | ".join(FIELDS), "|")
    print("|---" * (len(FIELDS) + 1) + "|")
    for row in raymt.evaluate(run, folder / "test.{lang}").directions:
        print(f"| {row.source}-{row.target} |", " | ".join(str(row[key]) for key in FIELDS), "|")


def count_refused(translator: raymt.Translator, templates: list[Path], target: str) -> int:
    """Translate the templates, and print how many of the results msgfmt accepts."""
    refused = entries = flagged = 0
    for template in templates:
        done = translator.translate_document(template.read_text("utf-8"), "en", target, "po")
        checked = subprocess.run(MSGFMT, input=done.encode(), capture_output=True)
        entries += done.count("\nmsgid ") - 1
        flagged += done.count("-format\n")
        if checked.returncode:
            refused += 1
            print(f"{template.name}: {checked.stderr.decode()}", file=sys.stderr)
    print(
        f"en-{target}: {len(templates) - refused} of {len(templates)} PO files pass msgfmt "
        f"({entries} entries, {flagged} with a format flag)"
    )
    return refused


def main(run: str, data: str = "runs/libreoffice-data") -> None:
    templates = sorted(Path(data).glob("templates/*.pot"))
    if not templates:
        sys.exit(f"{data} has no templates. Give the folder that prepare.py wrote.")
    if not shutil.which("msgfmt"):
        sys.exit("There is no msgfmt. Install the package gettext.")
    try:
        show_scores(run, Path(data))
        translator = raymt.Translator(run)
        targets = [target for source, target in translator.directions if source == "en" != target]
        refused = sum(count_refused(translator, templates, target) for target in targets)
    except raymt.RaymtError as error:
        sys.exit(f"Error: {error}")
    sys.exit(bool(refused))


if __name__ == "__main__":
    main(*sys.argv[1:]) if 2 <= len(sys.argv) <= 3 else sys.exit(__doc__)
