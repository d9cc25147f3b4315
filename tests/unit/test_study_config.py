"""From a study's files and overrides to each run's config, with sweeps and seeds."""

import re
from pathlib import Path

import pytest

import raymt
from raymt import RaymtError
from raymt.config.load import build_config, from_environment
from raymt.config.load_study import load_study
from raymt.errors import forget_withheld

BASE = """
languages: [en, de]
output: ../out
tokens: 5_000
data: {train: ["train.{lang}"]}
model: {architecture: cpg, dropout: 0.2}
runs: {first: {}, unused: }
"""
RATES = "sweep: {train.learning_rate: [0.002, 0.004]}"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/base.yaml").write_text(BASE)

    def load(text, *overrides):
        (path := tmp_path / "mine.yaml").write_text(f"include: common/base.yaml\n{text}")
        return load_study(path, overrides)

    return load


def test_an_included_run_is_the_same_in_every_study(load, tmp_path):
    study = load("train: {steps: 7}\nruns: {more: {base: first, languages: [en, fr]}}")
    assert list(study.runs) == ["first", "more"]
    first, more = study.runs.values()
    assert first == load_study(tmp_path / "common/base.yaml").runs["first"]
    assert (first.tokens, more.tokens, more.tree["train"]) == (5000, None, {"steps": "7"})
    assert (more.after, more.tree["base"]) == ("first", str(tmp_path / "out/first"))
    assert more.tree["model"] == {"dropout": "0.2"}
    assert more.tree["data"]["train"] == [{"path": str(tmp_path / "common/train.{lang}")}]


def test_overrides_are_neither_lost_nor_overreaching(load):
    text = "runs: {more: {base: first, train: {steps: 7}}}"
    more = load(text, "tokens=null", "runs.more.model.width=64").runs["more"].tree
    assert (more["train"]["steps"], more["model"]["width"]) == ("7", "64")


def test_overrides_reach_every_run_or_one(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "common")
    overrides = "output=here", "data.root=text", "train.steps=3", "runs.b.train.seed=5"
    study = load("runs: {b: {tokens: 9}}\nreport: {tables: [{runs: [first, b]}]}", *overrides)
    b, first = (build_config(run.tree) for run in study.runs.values())
    assert [run.tokens for run in study.runs.values()] == [None, None]
    assert (b.train.steps, b.train.seed, first.train.steps, first.train.seed) == (3, 5, 3, 1)
    assert (first.output, first.data.root) == (
        str(Path.cwd() / "here/first"),
        str(Path.cwd() / "text"),
    )
    assert first.data.train[0].path == "train.{lang}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs `runs`"),
        ("run: {a: {}}", "Did you mean 'runs'"),
        ("runs: [a]", "must be a section"),
        ("runs: {a: {output: x}}", "once, for the whole study"),
        ("runs: {../a: {}}", "cannot name"),
        ("runs: {First: {}}", "Two runs are named"),
        ("runs: {a: {base: b}, b: {base: a}}", "each other's base"),
        ("runs: {a: {base: frist}}", "Did you mean 'first'"),
        ("runs: {a: {tokens: 5, train: {steps: 5}}}", "Keep one"),
        ("runs: {a: {tokens: 0}}", "at least 1"),
        ("runs: {a: {}}\nparallel: 0", "at least 1"),
        ("report: {tables: [{runs: [first, b via en]}]}", "no run 'b'"),
        ("report: {probes: [{runs: [first], train: a}]}", "needs both"),
    ],
)
def test_bad_studies_are_refused(load, text, message):
    with pytest.raises(RaymtError, match=message):
        load(text)


def test_a_file_cannot_include_itself_and_a_study_is_not_trained(tmp_path):
    (path := tmp_path / "a.yaml").write_text("include: a.yaml\nruns: {a: }")
    with pytest.raises(RaymtError, match="includes itself"):
        load_study(path)
    path.write_text("runs: {a: }")
    with pytest.raises(RaymtError, match="raymt study"):
        raymt.train(path)


def settings(study, name):
    return build_config(study.runs[name].tree)


def bases(study):
    return {name: run.after for name, run in study.runs.items() if run.after}


def test_the_seed_that_a_run_has_anyway_keeps_its_folder_and_its_config(load):
    text = "runs: {a: {}, b: {train: {seed: 2}}}"
    before, after = load(text), load(text, "seeds=[3,1,2]")
    assert after.systems == {"a": ("a.seed-3", "a", "a.seed-2"), "b": ("b.seed-3", "b.seed-1", "b")}
    assert all(after.runs[name].tree == run.tree for name, run in before.runs.items())
    assert [settings(after, name).train.seed for name in after.runs] == [3, 1, 2] * 2
    assert after.report.tables[0].runs == ("a", "b")
    assert load(text, "seeds=3,1,2") == after


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("sweep: {train.learning_rate: [0.002, 0.004], model.rank: [1, null]}", ()),
        ("sweep: {train: {learning_rate: [2e-3, 0.0040]}, model: {rank: [1, ~]}}", ()),
        ("", ("sweep.train.learning_rate=0.002,0.004", "sweep.model.rank=[1,null]")),
        ("", ("sweep={train.learning_rate: [0.002, 0.004], model.rank: [1, null]}",)),
        (RATES, ("runs.run.sweep.model.rank=[1,null]",)),
    ],
)
def test_a_sweep_is_a_grid_however_it_is_written(load, text, overrides):
    study = load(text, *overrides)
    grid = {
        f"run.rank-{rank or 'null'}.learning_rate-{rate}": (rate, rank)
        for rate in (0.002, 0.004)
        for rank in (1, None)
    }
    assert study.report.tables[0].runs == tuple(study.runs) == tuple(grid)
    for name, (rate, rank) in grid.items():
        config = settings(study, name)
        assert (config.train.learning_rate, config.model.rank) == (rate, rank)
        assert study.runs[name].sweep == {"train.learning_rate": rate, "model.rank": rank}


def test_a_report_names_all_the_points_of_a_run_or_one(load):
    study = load(
        f"{RATES}\nseeds: [2, 1]\nruns: {{a: }}\n"
        "report: {tables: [{runs: [a.learning_rate-0.004, a, a via en]}], maps: [{runs: [a]}]}"
    )
    low, high = "a.learning_rate-0.002", "a.learning_rate-0.004"
    assert study.report.tables[0].runs == (high, low, f"{low} via en", f"{high} via en")
    assert study.report.maps[0].runs == (f"{low}.seed-2", f"{high}.seed-2")


def test_the_later_of_a_sweep_and_a_plain_value_wins(load):
    text = (
        f"{RATES}\nseeds: [1, 2]\nruns:\n  a: {{train: {{learning_rate: 0.1, seed: 7}}}}\n"
        "  b: {sweep: null, seeds: [3]}\n  c: {seeds: null, sweep: {tokens: [9]}}"
    )
    points = [f"c.tokens-9.learning_rate-{rate}" for rate in (0.002, 0.004)]
    assert list(load(text).runs) == ["a", "b.seed-3", *points]
    assert load(text).runs[points[0]].tokens == 9
    assert list(load(text, "train.learning_rate=1", "train.steps=5").runs) == ["a", "b.seed-3", "c"]
    study = load("runs: {a: }", "runs.a.model.width=64", "sweep.model.width=16")
    assert settings(study, "a.width-16").model.width == 16


def test_each_run_interpolates_its_own_values_and_keeps_the_environment_out_of_its_name(
    load, tmp_path, monkeypatch
):
    monkeypatch.setenv("CORPUS", "secret-corpus")
    study = load(
        "seeds: [1, 2]\ndata: {valid: ['${train.seed}-${tokens}.tsv']}\n"
        "sweep: {tokens: [7], data.train.0.path: ['${oc.env:CORPUS}', ../a b/c, ../a/b/c]}"
    )
    forget_withheld()
    assert all(re.fullmatch(r"\w[\w.-]+", name) and "secret" not in name for name in study.runs)
    data = [settings(study, name).data for name in study.runs]
    assert [Path(own.valid[0].path).name for own in data] == ["1-7.tsv", "2-7.tsv"] * 3
    paths = tmp_path / "secret-corpus", tmp_path.parent / "a b/c", tmp_path.parent / "a/b/c"
    assert [own.train[0].path for own in data[::2]] == list(map(str, paths))
    first = next(iter(study.runs.values()))
    assert "${oc.env:CORPUS}" in str(from_environment(first.tree)) and "secret" not in str(
        first.sweep
    )


def test_sections_and_roots_can_be_swept(load, tmp_path):
    study = load("sweep: {model: [{width: 8, heads: 2}], data.root: [here]}")
    config = settings(study, "run.root-here.heads-2.width-8")
    assert (config.model.width, config.model.heads, config.model.dropout) == (8, 2, 0.2)
    assert (config.data.root, config.data.train[0].path) == (str(tmp_path / "here"), "train.{lang}")


def test_a_run_builds_on_the_matching_seed_and_point(load, tmp_path):
    study = load("seeds: [1, 2]\nsweep: {model.width: [8, 16]}\nruns: {b: {base: a}, a: }")
    ends = [f"width-{width}{seed}" for width in (8, 16) for seed in ("", ".seed-2")]
    assert bases(study) == {f"b.{end}": f"a.{end}" for end in ends}
    assert study.runs["b.width-8.seed-2"].tree["base"] == str(tmp_path / "out/a.width-8.seed-2")
    study = load(f"{RATES}\nseeds: [2]\nruns: {{b: {{base: first}}}}")  # which takes only the seeds
    assert set(bases(study).values()) == {"first.seed-2"} and len(study.runs) == 3
    study = load(
        f"runs:\n  a: {{seeds: [1, 2], {RATES}}}\n  b: {{base: a.learning_rate-0.004}}\n"
        "  c: {base: a.learning_rate-0.002.seed-1, seeds: [5]}\n  d: {sweep: {base: [b, first]}}"
    )
    assert bases(study) == {
        "b": "a.learning_rate-0.004",
        "c.seed-5": "a.learning_rate-0.002",
        "d.base-b": "b",
        "d.base-first": "first",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: [1, 1]", "different whole numbers"),
        ("seeds: [-1]", "different whole numbers"),
        ("seeds: [1, x]", r"seeds\[1\] must be a whole number"),
        ("sweep: [1, 2]", "sweep must give a list"),
        ("sweep: {train.seed: []}", "one or more values"),
        ("sweep: {train.seed: '${tokens}'}", "one or more values"),
        ("sweep: {train.clip: [0.1, 1e-1]}", "twice"),
        ("sweep: {trian.seed: [1]}", "'sweep.trian'. Did you mean 'train'"),
        ("sweep: {'train.seed=1': [1]}", "names no setting"),
        ("sweep: {output: [a, b]}", "once, for the whole study"),
        ("sweep: {seeds: [1, 2]}", "Unknown setting 'sweep.seeds'"),
        ("sweep: {tokens: [5], train.steps: [5]}", "same setting"),
        ("sweep: {model: [{width: 8}], model.width: [4]}", "same setting"),
        ("sweep: {train.seed: [1, 2]}\nseeds: [1]", "both set train.seed"),
        (RATES + "\nreport: {tables: [{runs: [first]}]}", "changes no run"),
        (RATES + "\nreport: {tables: [{runs: [run.learning_rate-0.2]}]}", "Did you mean 'run.l"),
        ("runs: {a: {sweep: {tokens: [5, 6]}}, b: {base: a}}", "several points.*base: a.tokens-5"),
        ("tokens: 7\nruns: {a: {sweep: {tokens: [5]}}, b: {base: a.tokens-6}}", "Did you mean"),
        ("sweep: {tokens: [5]}\nruns: {a: , b: {base: a, sweep: {tokens: [6]}}}", "no point"),
        ("runs: {a: {seeds: [1, 2]}, b: {base: a, seeds: [3]}}", "the seed 3, which its base a"),
        ("sweep: {model.width: [8]}\nruns: {b: {base: first}}", "cannot sweep model.width"),
        ("seeds: [2]\nruns: {a: {base: b}, b: {base: a}}", "each other's base"),
    ],
)
def test_bad_sweeps_and_seeds_are_refused(load, text, message):
    with pytest.raises(RaymtError, match=message):
        load(text)


@pytest.mark.parametrize(
    "keys",
    [
        {"seeds": range(10**12)},
        {"sweep": {f"train.{key}": range(400) for key in ("steps", "warmup", "seed", "clip")}},
        {"seeds": range(300), "runs": {"a": {}, "b": {}}},
    ],
)
def test_too_many_runs_are_refused_before_any_is_built(keys):
    with pytest.raises(RaymtError, match="more than 500 runs"):
        load_study({"output": "out", "tokens": "no number"} | keys)


def test_an_emptied_root_leaves_each_corpus_beside_its_file(load, tmp_path):
    study = load("data: {root: '${oc.env:RAYMT_NO_SUCH,null}', valid: [v]}\nruns: {own: {}}")
    data = study.runs["own"].tree["data"]
    assert data["train"] == [{"path": str(tmp_path / "common/train.{lang}")}]
    assert data["valid"] == [{"path": str(tmp_path / "v")}]
