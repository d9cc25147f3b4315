"""Make what the T5 configs need: python prepare.py MULTI30K OUTPUT

OUTPUT gets `t5-small`, which is the imported model, and Czech paired with machine translations:
t5-small's German and Romanian for half of Multi30k's English, and its French for the other half.
`t5-small-with-prompts` is the same model with untrained prompts for Czech, for finetune.yaml.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

import raymt

SOURCE = "google-t5/t5-small"
NAMES = {"en": "English", "de": "German", "fr": "French", "ro": "Romanian", "cs": "Czech"}
FILES = ["config.json", "model.safetensors", "spiece.model", "tokenizer.json", "README.md"]


def import_with_prompts(output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(
            snapshot_download(SOURCE, allow_patterns=FILES), f"{scratch}/t5-small"
        )
        config = json.loads((path := Path(copy, "config.json")).read_text())
        for source, target in (("en", "cs"), ("cs", "de"), ("cs", "fr"), ("cs", "ro")):
            prefix = f"translate {NAMES[source]} to {NAMES[target]}: "
            config["task_specific_params"][f"translation_{source}_to_{target}"] = {"prefix": prefix}
        path.write_text(json.dumps(config))
        raymt.import_model(copy, output)


def main(multi30k: str, output: str) -> None:
    folder = Path(output)
    if not (folder / "t5-small").exists():
        raymt.import_model(SOURCE, folder / "t5-small")
    if not (folder / "t5-small-with-prompts").exists():
        import_with_prompts(folder / "t5-small-with-prompts")
    rows = list(raymt.read_corpus(f"{multi30k}/train.{{lang}}.gz", ["en", "cs"]))
    translator = raymt.Translator(folder / "t5-small")
    for code, half in (("de", rows[::2]), ("fr", rows[1::2]), ("ro", rows[::2])):
        print(f"Translating {len(half):,} sentences into {NAMES[code]}", file=sys.stderr)
        translations = translator.translate([row["en"] for row in half], "en", code, beam=1)
        for side, lines in (("cs", [row["cs"] for row in half]), (code, translations)):
            text = "".join(f"{line}\n" for line in lines)
            (folder / f"translated.cs-{code}.{side}").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
