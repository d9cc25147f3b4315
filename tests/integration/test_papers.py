"""The papers' own studies run for a few steps, on toy text in the layouts of their corpora."""

import json
import zipfile
from itertools import combinations, permutations
from pathlib import Path

import pytest
import samples
import toy

import raymt

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = [
    *("train.steps=12", "train.batch_tokens=100", "train.warmup=2", "decode.beam=1"),
    *("model.width=8", "model.heads=2", "model.feed_forward=8"),
    *("model.encoder_layers=2", "model.decoder_layers=1"),
    *("tracking.enabled=false", "cluster.device=cpu", "parallel=2"),
]

pytestmark = pytest.mark.slow


@pytest.fixture
def write(corpus, tmp_path):
    def write(name, layout, split, code):
        lines = toy.lines(corpus / f"{split}.en")[: 200 if split == "train" else 4]
        rows = [{code: " ".join(word + code for word in line.split())} for line in lines]
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(samples.FORMATS[layout][1](rows, code))
        return path

    return write


@pytest.fixture
def run(tmp_path):
    def run(config, *more):
        places = f"data.root={tmp_path}", f"output={tmp_path / 'runs'}"
        result = raymt.study(CONFIGS / config, [*SMALL, *places, *more], progress=False)
        assert all(run["steps"] == 12 for run in result["runs"])
        return result

    return run


def groups(result, table=0):
    return [
        (group["kind"], {f"{row['source']}-{row['target']}" for row in group["directions"]})
        for group in result["tables"][table]["groups"]
    ]


def test_europarl(write, run, tmp_path, monkeypatch):
    toy.train_studies_in_this_process(monkeypatch)
    for pair in combinations(["de", "en", "es", "fr"], 2):
        with zipfile.ZipFile(tmp_path / f"{'-'.join(pair)}.txt.zip", "w") as archive:
            for name in ("README", "LICENSE", f"Europarl.{'-'.join(pair)}.xml"):
                archive.writestr(name, "no text")
            for code in pair:
                name = f"Europarl.{'-'.join(pair)}.{code}"
                archive.write(write("side", "lines", "train", code), name)
    for code in ("en", "ru"):
        write(f"corpus.en_ru.1m.{code}", "lines", "train", code)
    for code in ("en", "de", "es", "fr", "ru"):
        write(f"newstest2012.{code}", "lines", "valid", code)
        write(f"newstest2013.{code}", "lines", "test", code)
    examples = toy.inference_examples(30)
    (tmp_path / "mnli.jsonl").write_text(
        "".join(
            json.dumps({"gold_label": label, "sentence1": a, "sentence2": b}) + "\n"
            for a, b, label in examples
        )
    )
    toy.write_xnli(tmp_path / "xnli.tsv", dict.fromkeys(["de", "en", "ru", "zh"], examples))

    assert len(groups(run("europarl/joint.yaml"))[0][1]) == 12
    added = groups(run("europarl/new-language.yaml"))
    assert ("zero-shot", {"de-ru", "es-ru", "fr-ru", "ru-de", "ru-es", "ru-fr"}) in added
    tuned = run("europarl/fine-tuning.yaml")["runs"]
    assert sum(own["action"] == "finetune" for own in tuned) == 4
    hubs = run("europarl/hubs.yaml")
    held_out = [groups(hubs, table)[1][1] for table in (1, 2, 3)]
    assert held_out == [{"es-fr", "fr-es"}, {"de-fr", "fr-de"}, {"de-es", "es-de"}]
    files = [
        f"report.probes.0.{o}"
        for o in (f"train={tmp_path}/mnli.jsonl", f"test={tmp_path}/xnli.tsv")
    ]
    inside = run("europarl/encoders.yaml", *files)
    probed = inside["probes"][0]["runs"]
    assert {row["language"] for row in probed["shared"]["results"]} == {"en", "de"}
    assert {row["language"] for row in probed["modular-ru"]["results"]} == {"en", "de", "ru"}
    assert len(inside["maps"][0]["runs"]["modular-ru"]) == 4 * 5
    assert "Layer 2" in Path(inside["markdown"]).read_text()


def test_iwslt15(write, run, monkeypatch):
    toy.train_studies_in_this_process(monkeypatch)
    for other in ("cs", "de", "fr", "th", "vi"):
        for code in ("en", other):
            pair = f"en-{other}"
            write(f"{pair}/train.tags.{pair}.{code}", "tags", "train", code)
            write(f"{pair}/IWSLT15.TED.dev2010.{pair}.{code}.xml", "sgml", "valid", code)
            write(f"{pair}/IWSLT15.TED.tst2013.{pair}.{code}.xml", "sgml", "test", code)
    for config in ("supervised", "low-resource"):
        [(kind, directions)] = groups(run(f"iwslt15/{config}.yaml"))
        assert (kind, len(directions)) == ("supervised", 10)


def test_iwslt17(write, run):
    """Unlike the others, it trains each run in a process of its own, as a study really does."""
    for pair in permutations(["de", "en", "it", "nl", "ro"], 2):
        name = "-".join(pair)
        write(f"IWSLT17.TED.tst2017.mltlng.{name}.{pair[0]}.xml", "sgml", "test", pair[0])
        for code in pair:
            write(f"train.tags.{name}.{code}", "tags", "train", code)
            write(f"IWSLT17.TED.dev2010.{name}.{code}.xml", "sgml", "valid", code)
    supervised, zero_shot = groups(run("iwslt17/zero-shot.yaml"))
    assert len(supervised[1]) == 16
    assert zero_shot == ("zero-shot", {"de-nl", "nl-de", "it-ro", "ro-it"})
