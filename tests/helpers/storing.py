"""Make the runs that later versions must still open.

Usage: python tests/helpers/storing.py tests/stored/format-N

Run it once for each new format. The folders that are already there are never made again.
"""

import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import toy

import raymt
from raymt.records import content_hash

MODELS = {
    "modular": {},
    "shared": {"architecture": "shared"},
    "pairwise": {"architecture": "pairwise"},
    "cpg": {"architecture": "cpg", "language_width": 2, "rank": 1},
    "lstm": {"backbone": "lstm", "width": 16},
    "family": {
        "encoder_sharing": "group",
        "decoder_sharing": "all",
        "groups": {"germanic": ["en", "de"]},
        "adapter_width": 4,
    },
}
# Runs on a base, by their folders in `derived`: the command, the base, the target and the settings.
DERIVED = {
    "direction": (
        "finetune",
        "modular",
        "de",
        ["train.adapter=direction", "train.adapter_width=4"],
    ),
    "domain": ("finetune", "modular", "de", ["train.adapter=law", "train.adapter_width=4"]),
    "grown": ("finetune", "imported/t5", "de", ["data.new_pieces.de=5"]),
    "t5-and-cs": (
        "add_language",
        "imported/t5",
        "cs",
        ["train.adapter=language", "train.adapter_width=4"],
    ),
    "nllb-and-cs": ("add_language", "imported/nllb", "cs", []),
}
IMPORTED = ("t5", "nllb", "marian")


def finished(made, cache, name):
    tree = toy.config(
        made / "data",
        made / name,
        languages=["en", "de"],
        data={"valid": [], "cache": cache},
        model={"width": 24, "feed_forward": 24} | MODELS[name],
        train={"steps": 500, "learning_rate": 0.01},
    )
    return raymt.train(tree)


def interrupted(made, cache):
    """With all that the others lack: a base, held-out sets, synthesis, best steps and AMSGrad."""
    train = {"steps": 200, "bridge": "pivot", "validate_every": 20, "average": 2, "amsgrad": True}
    tree = toy.config(
        made / "data",
        made / "interrupted",
        base=str(made / "modular"),
        languages=["en", "fr"],
        data={"valid": [], "hold_out": 10, "cache": cache},
        train=train | {"learning_rate": 0.01, "warmup": 20},
    )
    toy.interrupt(tree, after=165, job=raymt.add_language)
    whole = raymt.add_language(tree, [f"output={made.parent / 'whole'}"])
    return toy.events(whole, "chosen")[-1]["loss"]


def untidy(made, cache):
    """A stopped run on text with no-break spaces and a test suite."""
    (data := made / "untidy-data").mkdir()
    sides = ""
    for code in ("en", "de", "fr"):
        lines = toy.lines(made / f"data/train.{code}")[:40]
        text = "".join(line.replace(" ", "\xa0\xad", 1) + "\n" for line in lines)
        (data / f"train.{code}").write_text(text)
        tag = "src" if code == "en" else "ref"
        sides += f'<{tag} lang="{code}"><seg id="1">{text.splitlines()[0]}</seg></{tag}>'
    documents = f'<doc id="a">{sides}</doc><doc id="b" testsuite="x">{sides}</doc>'
    (data / "valid.xml").write_text(f"<dataset>{documents}</dataset>")
    corpora = {"train": ["train.{lang}"], "valid": ["valid.xml"]}
    tree = toy.config(
        data,
        made / "untidy",
        data=corpora | {"cache": cache},
        model={"width": 8, "feed_forward": 8},
        train={"steps": 8, "warmup": 2, "checkpoint_every": 4, "valid_directions": 3},
    )
    toy.interrupt(tree, after=5)
    whole = raymt.train(tree, [f"output={made.parent / 'whole-untidy'}"])
    toy.save(toy.events(whole, "validated")[-1]["losses"], data / "losses.json")


def derived(made, corpus, cache):
    """Import a model of each family, make the short runs of DERIVED, and export one of those."""
    import public_models

    for kind in IMPORTED:
        public_models.write(kind, corpus / kind, corpus)
        raymt.import_model(corpus / kind, made / "imported" / kind)
    for name, (command, base, target, overrides) in DERIVED.items():
        changes = {"languages": ["en", target], "base": str(made / base)}
        changes |= {"data": {"valid": [], "cache": cache}, "train": {"steps": 5, "warmup": 1}}
        tree = toy.config(made / "data", made / "derived" / name, **changes)
        getattr(raymt, command)(tree, overrides)
    raymt.export(made / "derived/t5-and-cs", "en", "cs", made / "imported/export")


def scores(run, sources, target="de", **options):
    """The translations alone would survive a small change to the model's arithmetic."""
    found = raymt.Translator(run).n_best(sources, "en", target, 1, **options)
    return [best["score"] for (best,) in found]


def other_scores(folder, sources):
    """Return the greedy scores of each imported and derived model, and of the export of one."""
    found = {kind: scores(folder / "imported" / kind, sources[:2], beam=1) for kind in IMPORTED}
    for name, (_, _, target, _) in DERIVED.items():
        domain = "law" if name == "domain" else None
        found[name] = scores(folder / "derived" / name, sources[:2], target, beam=1, domain=domain)
    found["export"] = scores(folder / "imported/export", sources[:2], "cs", beam=1)
    return found


def anonymise(run, made, scratch):
    (run / ".lock").unlink()
    for name in ("config.yaml", "events.jsonl", "run.json"):
        text = (run / name).read_text().replace(str(made), "/stored")
        text = text.replace(scratch, "/stored").replace(f'"{platform.node()}"', '"node"')
        (run / name).write_text(text)
    record = json.loads((run / "run.json").read_text())
    toy.save(record | {"sha256": content_hash(record)}, run / "run.json")


def main(target):
    if target.exists():
        sys.exit(f"{target} exists. A new format gets a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        corpus, made = toy.write_toy_corpus(Path(scratch)), Path(scratch) / "made"
        (made / "data").mkdir(parents=True)
        for code in ("en", "de", "fr", "cs"):
            lines = toy.lines(corpus / f"train.{code}")[:400]
            (made / f"data/train.{code}").write_text("".join(f"{line}\n" for line in lines))
        cache, sources = f"{scratch}/cache", toy.lines(corpus / "test.en")[:10]
        translations = {
            name: raymt.Translator(finished(made, cache, name)).translate(sources, "en", "de")
            for name in MODELS
        }
        expected = {"sources": sources, "translations": translations}
        expected["scores"] = {name: scores(made / name, sources) for name in MODELS}
        expected["final_loss"] = interrupted(made, cache)
        untidy(made, cache)
        raymt.export(made / "modular", "en", "de", made / "export")
        derived(made, corpus, cache)
        expected["other_scores"] = other_scores(made, sources)
        for record in made.rglob("run.json"):
            anonymise(record.parent, made, scratch)
        for start in made.glob("derived/*/.start"):  # which a run writes again when it resumes
            shutil.rmtree(start)
        (made / "expected.json").write_text(
            json.dumps(expected, indent=1, ensure_ascii=False) + "\n"
        )
        shutil.copytree(made, target)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if sys.argv[1:] else sys.exit(__doc__)
