"""Includes, interpolation, the environment, DictConfig and {pair}."""

import re
import zipfile
from itertools import combinations

import pytest
import toy
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import raymt
from raymt import RaymtError
from raymt.config.interpolation import escaped
from raymt.config.load import from_environment, read_tree
from raymt.config.load_study import load_study
from raymt.config.trees import to_tree
from raymt.errors import forget_withheld
from raymt.planning.run_config import read_run_config

MINIMAL = 'languages: [en, no]\noutput: out\ndata: {train: ["train.{lang}"]}\n'
TREE = {"languages": ["en", "de"], "output": "/out", "data": {"train": ["/t.{lang}"]}}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    forget_withheld()


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def load(write):
    write("common/base.yaml", MINIMAL)

    def load(text="", *overrides):
        return toy.load_config(write("a.yaml", f"include: common/base.yaml\n{text}"), overrides)

    return load


def test_includes_merge_in_order_and_keep_their_own_paths(load, write, tmp_path):
    write("one.yaml", "include: common/base.yaml\ntrain: {seed: 2, steps: 10}\noutput: one")
    write("two.yaml", "include: common/base.yaml\ntrain: {seed: 3}\ndata: {test: [t.tsv]}")
    config = toy.load_config(write("deep/c.yaml", "include: [../one.yaml, ../two.yaml]"))
    assert (config.train.seed, config.train.steps, config.languages) == (3, 10, ("en", "no"))
    assert config.output == str(tmp_path / "one")  # base.yaml counts only the first time
    assert config.data.train[0].path == str(tmp_path / "common/train.{lang}")
    assert config.data.test[0].path == str(tmp_path / "t.tsv")
    assert load("data: {root: corpora}").data.train[0].path == "train.{lang}"


def test_bad_includes(write):
    write("b.yaml", "include: a.yaml")
    with pytest.raises(RaymtError, match="includes itself"):
        toy.load_config(write("a.yaml", "include: b.yaml"))
    with pytest.raises(RaymtError, match=r"Cannot read the config .*absent\.yaml"):
        toy.load_config(write("a.yaml", "include: absent.yaml"))


def test_references_see_overrides_presets_and_absolute_paths(load, tmp_path):
    text = "output: runs/lr-${train.learning_rate}\ndata: {cache: '${output}/c'}"
    assert load(text).output == str(tmp_path / "runs/lr-0.008")
    assert load(text, "model.preset=base").output == str(tmp_path / "runs/lr-0.001")
    assert load(text, "train.learning_rate=4e-3").data.cache == str(tmp_path / "runs/lr-4e-3/c")
    assert load("", "output=${languages[1]}-${languages.0}").output == str(tmp_path / "work/no-en")
    assert load("train: {steps: 70, warmup: '${.steps}'}").train.warmup == 70
    data = load("data: {test: [t.tsv], valid: '${data.test}'}").data
    assert data.valid == data.test
    uri = load("tracking: {uri: 'sqlite:///${train.seed}.db'}").tracking.uri
    assert uri == f"sqlite:///{tmp_path}/1.db"


@pytest.mark.parametrize("key", ["experiment", "HOME", "train.sed"])
def test_a_reference_to_an_unknown_key_is_an_error(load, key):
    with pytest.raises(RaymtError, match=re.escape(f"output refers to ${{{key}}}, which is not")):
        load(f"output: runs/${{{key}}}")


@pytest.mark.parametrize("text", ["a${", "${}", "${x y}", "${VAR:-x}", "${a${b}}", "${output.x}"])
def test_a_malformed_interpolation_is_an_error(load, text):
    with pytest.raises(RaymtError, match=r"tracking\.experiment"):
        load("", f"tracking.experiment={text}")


@pytest.mark.parametrize(("text", "expected"), [(r"\${x}", "${x}"), ("$x", "$x"), ("???", "???")])
def test_an_escaped_interpolation_stays_text(load, text, expected):
    assert load("", f"tracking.experiment={text}").tracking.experiment == expected
    assert load("", f"tracking.experiment=${{train.seed}}{text}").tracking.experiment == (
        f"1{expected}"
    )


@given(st.lists(st.sampled_from(["$", "{", "}", "\\", "${x}", "${train.seed}", "a"]), min_size=1))
def test_a_stored_config_loads_back_unchanged(parts):
    tree = to_tree(toy.load_config(TREE))
    tree["tracking"]["experiment"] = "".join(parts)
    assert to_tree(toy.load_config(escaped(tree))) == tree


BOMB = "a0: xx\n" + "".join(f"a{i + 1}: '{f'${{a{i}}}' * 9}'\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output: ${oc.env:RAYMT_UNSET}", "environment variable RAYMT_UNSET, which is not set"),
        ("output: ${output}/a", "output refers to itself"),
        ("output: ${base}\nbase: ${output}", "refers to itself"),
        ("output: ${train.warmup}", "Give that setting in the config"),
        ("base: b\noutput: ${model.width}", "Give that setting in the config"),
        ("output: ${oc.env:'}", "Cannot resolve output"),
        (BOMB, "expands to over"),
    ],
    ids=range(7),
)
def test_bad_interpolations(load, text, message):
    with pytest.raises(RaymtError, match=re.escape(message)):
        load(text)


def test_the_environment_is_resolved_and_remembered_unresolved(write, tmp_path, monkeypatch):
    monkeypatch.setenv("CORPORA", "secret-place")
    monkeypatch.setenv("SECOND", "no")
    text = (
        "languages: [en, '${oc.env:SECOND}']\noutput: ${data.root}/run-${train.seed}\n"
        "base: ${oc.env:RAYMT_UNSET,null}\ntrain: {steps: '${oc.env:RAYMT_UNSET,20}'}\n"
        "data: {root: '${oc.env:CORPORA}', train: ['t.{lang}']}"
    )
    run = read_run_config(None, write("a.yaml", text), ())
    assert (run.languages, run.config.train.steps, run.base) == (("en", "no"), 20, None)
    assert run.config.output == str(tmp_path / "secret-place/run-1")
    assert run.shown_settings["output"] == "${oc.env:CORPORA}/run-1"
    assert run.shown_settings["languages"] == ["en", "${oc.env:SECOND}"]
    assert "secret-place" not in str(run.shown_settings)
    with pytest.raises(RaymtError, match=re.escape("${oc.env:CORPORA}/t.en")):
        raymt.plan(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("override", "value", "expected"),
    [
        ("data.root=${oc.env:SHORT}", "acme", "/${oc.env:SHORT}/t.en"),
        ("data.root=${oc.env:SHORT}", "/acme", "/${oc.env:SHORT}/t.en"),
        ("data.train=for-${oc.env:SHORT}.{lang}", "acme", "/for-${oc.env:SHORT}.en"),
        ("train.steps=${oc.env:SHORT}", "acme", "not '${oc.env:SHORT}'"),
        ("model.preset=${oc.env:SHORT}", "acme", "cannot be '${oc.env:SHORT}'"),
        ("train.batch_tokens=${oc.env:SHORT}", "7", "at least 8, not ${oc.env:SHORT}."),
    ],
)
def test_a_short_value_from_the_environment_is_redacted(monkeypatch, override, value, expected):
    monkeypatch.setenv("SHORT", value)
    with pytest.raises(RaymtError, match=re.escape(expected)) as caught:
        raymt.plan(TREE | {"output": "out", "data": {"train": ["t.{lang}"]}}, [override])
    assert value not in str(caught.value)


def test_a_short_value_is_not_redacted_in_unrelated_text(monkeypatch):
    monkeypatch.setenv("SHORT", "8")
    with pytest.raises(RaymtError, match=r"at least 8, not 7\."):
        raymt.plan(TREE, ["cluster.workers=${oc.env:SHORT}", "train.batch_tokens=7"])


def test_a_dict_config(write, tmp_path, monkeypatch):
    config = OmegaConf.load(write("a.yaml", MINIMAL + "train: {seed: 4, amsgrad: no}"))
    config.output = "runs/${train.seed}"
    loaded = toy.load_config(config, ["train.seed=5"])
    assert (loaded.languages, loaded.train.amsgrad) == (("en", "no"), False)
    assert loaded.output == str(tmp_path / "work/runs/5")
    assert OmegaConf.to_container(config)["output"] == "runs/${train.seed}"
    config.output = "???"
    with pytest.raises(RaymtError, match="'output' is missing"):
        toy.load_config(config)
    assert toy.load_config(TREE | {"languages": config.languages}).languages == ("en", "no")


def test_a_section_of_a_larger_dict_config(monkeypatch):
    monkeypatch.setenv("PLACE", "/secret-place")
    own = TREE | {"output": "${paths.runs}/${name}"}
    app = OmegaConf.create({"name": "a", "paths": {"runs": "${oc.env:PLACE}"}, "raymt": own})
    tree = read_tree(app.raymt)
    assert tree["output"] == "/secret-place/a"
    assert from_environment(tree) == {"output": "${oc.env:PLACE}/a"}


def test_each_run_of_a_study_is_resolved_with_its_own_settings(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "/secret-place")
    text = (
        "languages: [en, de]\noutput: ${oc.env:PLACE}/${languages.1}\n"
        "data: {train: ['t${train.seed}.tsv']}\nruns: {a: {}, b: {train: {seed: 2}}}"
    )
    study = load_study(write("s.yaml", text), ["languages=[en,fr]"])
    assert str(study.output) == "/secret-place/fr"
    for (name, run), seed in zip(study.runs.items(), "12", strict=True):
        piped = read_run_config(None, write("run.yaml", yaml.safe_dump(run.tree)), ())
        assert piped.config.data.train[0].path == str(tmp_path / f"t{seed}.tsv")
        assert piped.shown_settings["output"] == f"${{oc.env:PLACE}}/fr/{name}"


def corpora(root, path, languages, **keys):
    data = {"root": str(root), "train": [{"path": path, **keys}]}
    run = read_run_config(None, TREE | {"languages": languages, "data": data}, ())
    return {corpus.path: corpus.languages for corpus in run.config.data.train}


def test_pair_finds_every_pair_that_has_files(write, tmp_path):
    for pair in ("de en", "en pt-BR", "de xx", "en en"):
        for code in pair.split():
            write(f"{pair.replace(' ', '-')}/train.{pair.replace(' ', '-')}.{code}", "text\n")
    path = "{pair}/train.{pair}.{lang}"
    assert corpora(tmp_path, path, ["en", "de", "pt-BR", "fr"]) == {
        "de-en/train.de-en.{lang}": ("de", "en"),
        "en-pt-BR/train.en-pt-BR.{lang}": ("en", "pt-BR"),
    }
    spelt = corpora(tmp_path, path, ["en", "de", "fr"], codes={"fr": "xx"})
    assert list(spelt.values()) == [("de", "en"), ("de", "fr")]


def test_pair_in_tables_and_archives(write, tmp_path):
    write("en-de.tsv", "en\tde\none\teins\n")
    write("fr-en.tsv", "fr\ten\ndeux\ttwo\n")
    rows = list(raymt.read_corpus(tmp_path / "{pair}.tsv", ["en", "de", "fr"]))
    assert rows == [{"en": "one", "de": "eins"}, {"en": "two", "fr": "deux"}]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("t.de-en.de", "eins\n")
        archive.writestr("t.de-en.en", "one\n")
    assert list(raymt.read_corpus(tmp_path / "all.zip/t.{pair}.{lang}", ["en", "de"])) == rows[:1]
    with pytest.raises(RaymtError, match="for any pair of en, cs"):
        raymt.read_corpus(tmp_path / "{pair}.tsv", ["en", "cs"])


def test_a_folder_of_fifty_corpora_is_one_line(write, tmp_path):
    languages = [f"l{n}" for n in range(200)]
    pairs = list(combinations(languages, 2))[::398]
    for a, b in pairs:
        write(f"c/{a}-{b}.tsv", "")
    assert sorted(corpora(tmp_path, "c/{pair}.tsv", languages).values()) == sorted(pairs)
    assert len(pairs) == 50


def test_a_section_that_was_copied_edited_or_overridden(monkeypatch):
    monkeypatch.setenv("PLACE", "/secret/place")
    OmegaConf.register_resolver("basename", lambda path: path.rpartition("/")[2], replace=True)
    own = TREE | {"output": "/${basename:${place}}/${raymt.train.seed}", "train": {"seed": 1}}
    app = OmegaConf.create({"place": "${oc.env:PLACE}", "raymt": own})
    assert toy.load_config(app.raymt, ["train.seed=2"]).output == "/place/2"
    assert toy.load_config(OmegaConf.merge(app.raymt, {"train": {"seed": 3}})).output == "/place/3"
    assert toy.load_config(app.pop("raymt")).output == "/place/1"


def test_dict_configs_inside_a_mapping_and_mandatory_values():
    corpus = OmegaConf.create({"path": "/t", "languages": ["en", "de"]})
    assert toy.load_config(TREE | {"data": {"train": [corpus]}}).data.train[0].languages == (
        "en",
        "de",
    )
    config = OmegaConf.create(TREE | {"base": "???"})
    with pytest.raises(RaymtError, match="'base' is missing"):
        toy.load_config(config)
    assert toy.load_config(config, ["base=/b"]).base == "/b"


def test_corpora_through_interpolation(load, write, tmp_path):
    beside = str(tmp_path / "t.tsv")
    for root in ("null", "'${oc.env:RAYMT_UNSET,null}'"):
        write("rooted.yaml", "include: common/base.yaml\ndata: {root: /elsewhere}")
        text = f"include: rooted.yaml\ndata: {{root: {root}, train: [t.tsv]}}"
        assert toy.load_config(write("a.yaml", text)).data.train[0].path == beside
    for value in ("${.test}", "${data.test}", "${oc.select:data.test}"):
        assert load(f"data: {{test: [t.tsv], valid: '{value}'}}").data.valid[0].path == beside
    assert load("data: {valid: '${oc.env:RAYMT_UNSET,null}'}").data.valid == ()
    test = load("data: {test: [{path: t, references: 'r${train.seed},t.tsv'}]}").data.test[0]
    assert test.references == (str(tmp_path / "r1"), beside)


def test_the_environment_stays_unresolved_in_includes_and_bases(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", str(write("secret-place/base.yaml", MINIMAL).parent))
    run = read_run_config(None, write("a.yaml", "include: ${oc.env:PLACE}/base.yaml"), ())
    assert run.shown_settings["output"] == "${oc.env:PLACE}/out"
    text = (
        "include: secret-place/base.yaml\noutput: ${oc.env:PLACE}\nmodel: {preset: small}\nruns:\n"
        "  a: {base: '${oc.env:RAYMT_UNSET,null}'}\n  b: {base: '${oc.env:RAYMT_UNSET,a}'}"
    )
    a, b = load_study(write("s.yaml", text)).runs.values()
    assert (a.tree["model"], b.after) == ({"preset": "small"}, "a")
    assert from_environment(b.tree)["base"] == "${oc.env:PLACE}/a"
