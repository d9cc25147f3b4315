"""Imported models, against transformers' own classes, and what can be done with them."""

import json
import os
import shutil
import tempfile
from types import SimpleNamespace

import live_server
import public_models
import pytest
import ranks
import torch
import toy
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

import raymt
from raymt import RaymtError, Translator
from raymt.cli.line_options import LineOptions
from raymt.cli.parallel import worker as parallel
from raymt.config.schema import DecodeSettings
from raymt.data.batching import pad
from raymt.data.readers.language_codes import resolve_language
from raymt.importing.prompts import ordinary_codes
from raymt.importing.tokenisers import STAND_INS
from raymt.inference import engines
from raymt.inference.engines import ModelEngine
from raymt.inference.export import ExportEngine
from raymt.inference.language_resolution import resolve_model_language
from raymt.languages import check_codes
from raymt.messages import warn_once
from raymt.model.backbones.base import HalfWeights
from raymt.model.forward import decode, encode
from raymt.model.loss import logits_of
from raymt.model.parameters import unflatten
from raymt.serving.detection import Detector
from raymt.storage.model_folder import StoredModel
from raymt.training.step import Step
from raymt.training.worker import Worker

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

EN_DE = ("en", "de")
SOURCES = [
    "one two three",
    "ﬁve  ten ж fünf. " + "eleven twelve " * 12,
    "six",
]  # ж is in no vocabulary
TARGETS = ["eins zwei drei", "fünf zehn " + "elf zwölf " * 12, "sechs"]


@pytest.fixture(scope="module")
def public(corpus, tmp_path_factory):
    """Each kind's source folder, its transformers model, and its import."""
    root, made = tmp_path_factory.mktemp("public"), {}
    for kind in public_models.KINDS:
        model = public_models.write(kind, root / kind, corpus)
        wanted = ["en", "de", "fr"] if kind == "m2m" else []
        folder = raymt.import_model(root / kind, root / f"{kind}.raymt", languages=wanted)
        made[kind] = SimpleNamespace(source=root / kind, model=model, folder=folder)
    return made


def ours(folder, sources, targets):
    """Return raymt's padded sources and targets, and its logits."""
    model = StoredModel(folder)
    halves, backbone = model.architecture.halves(EN_DE), model.architecture.backbone
    encoder, decoder = (model.architecture.weights(half, model.tensors) for half in halves)
    source, target = (
        torch.from_numpy(pad(model.vocabulary(half.vocabulary).encode(lines), half.ids))
        for half, lines in zip(halves, (sources, targets), strict=True)
    )
    states, mask = encode(backbone, encoder, source), source != encoder.ids.pad_id
    outputs = decode(backbone, decoder, states, mask, target)
    return source, target, logits_of(outputs, decoder.output, decoder.output_bias)


@torch.no_grad()
def assert_same_logits(folder, model, inputs, sources, targets):
    source, target, logits = ours(folder, sources, targets)
    assert source.equal(inputs["input_ids"])
    assert target.equal(inputs["labels"])
    expected, real = model(**inputs).logits, target != model.config.pad_token_id
    found = logits.view(*target.shape, -1)[:, :, : expected.shape[2]]
    torch.testing.assert_close(found[real], expected[real], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", public_models.KINDS)
def test_ids_and_logits_match_transformers(public, kind):
    own = public[kind]
    sources = SOURCES if kind != "nllb" else [line.replace("ﬁ", "fi") for line in SOURCES[::2]]
    targets = TARGETS if kind != "nllb" else TARGETS[::2]
    inputs = public_models.encoded(kind, own.source, sources, targets)
    assert_same_logits(own.folder, own.model, inputs, sources, targets)


@pytest.mark.parametrize("kind", public_models.KINDS)
def test_the_search_and_the_export_agree_with_forced_decoding(public, kind, tmp_path):
    engine = ModelEngine(public[kind].folder, "cpu")
    export = ExportEngine(raymt.export(public[kind].folder, *EN_DE, tmp_path / "export"), "cpu")
    sources = engine.vocabularies(EN_DE)[0].encode(SOURCES[::2])
    greedy = DecodeSettings(beam=1, length_penalty=0)
    found = [best for (best,) in engine.search(EN_DE, sources, greedy)]
    pairs = [(source, pieces) for source, (_, pieces) in zip(sources, found, strict=True)]
    scores = engine.score(EN_DE, pairs)
    assert list(map(sum, scores)) == pytest.approx([score for score, _ in found], rel=1e-4)
    # An export spreads no probability over the pieces that it may not write.
    _, target, logits = ours(public[kind].folder, SOURCES[:1], TARGETS[:1])
    vocabulary = engine.vocabularies(EN_DE)[1]
    start = target.shape[1] - 1 - len(ids := vocabulary.encode(TARGETS[:1])[0])
    logits[:, sorted({*vocabulary.unwritable} - {*target[0, :start].tolist()})] = -1e4
    expected = logits.log_softmax(1).gather(1, target.T)[start:, 0].tolist()
    assert export.score(EN_DE, [(sources[0], ids)])[0] == pytest.approx(expected, abs=1e-3)
    for (_, expected), ((_, pieces),) in zip(
        found, export.search(EN_DE, sources, greedy), strict=True
    ):
        assert pieces[:8] == expected[:8]


@pytest.mark.parametrize("kind", public_models.KINDS)
def test_the_packed_step_gives_the_gradients_of_transformers(corpus, public, kind, tmp_path):
    train = {"directions": ["en-de"], "label_smoothing": 0}
    tree = on(public[kind], corpus, tmp_path, "de", model={"dropout": 0}, train=train)
    worker = Worker(toy.plan_of(tree), ranks.alone())
    assert worker.packing.path.name == "packed"
    grads = (step := Step(worker, 0)).gradients()
    source, target = (
        torch.from_numpy(side[0].padded[0]) for side in (step.inputs.sources, step.inputs.targets)
    )
    model, pad_id = public[kind].model, public[kind].model.config.pad_token_id
    labels = target.masked_fill(target == pad_id, -100)
    logits = model(source, source != pad_id, labels=labels).logits.flatten(0, 1)
    if "marian" not in kind:  # the stand-ins' rows are copies of padding's
        logits = torch.cat([logits, logits[:, [pad_id] * len(STAND_INS)]], 1)
    loss = torch.nn.functional.cross_entropy(logits, labels.flatten())
    weights = model.get_encoder().named_parameters()
    first = next(w for name, w in weights if name.endswith((".wo.weight", "fc2.weight")))
    found = unflatten(grads["encoder/imported"], worker.modules["encoder/imported"].layout)
    (expected,) = torch.autograd.grad(loss, first)
    assert (found["0.feed_out.weight"] - expected).norm() < 1e-3 * expected.norm()


def on(public, corpus, output, code, **changes):
    train = {"steps": 3, "warmup": 1} | changes.pop("train", {})
    changes = {"languages": ["en", code], "train": train, "data": {"valid": []}} | changes
    return toy.config(corpus, output, base=str(public.folder), **changes)


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [("t5", None), ("flan", "language"), ("nllb", None), ("tagged-marian", "language")],
)
def test_an_added_language_learns_and_moves_nothing_else(
    corpus, public, tmp_path, said, kind, adapter
):
    own = public[kind]
    train = {"steps": 40, "learning_rate": 0.01, "adapter": adapter, "bridge": "none"}
    tree = on(own, corpus, tmp_path, "cs", languages=["en", "de", "cs"], train=train)
    run = raymt.add_language(tree)
    losses = [event["losses"] for event in toy.events(run, "step") if "en-cs" in event["losses"]]
    assert losses[-1]["en-cs"] < losses[0]["en-cs"] - 1
    diff = raymt.diff(own.folder, run)
    assert not (diff.affected or diff.modules.changed)
    assert ("adapter/encoder/cs" if adapter else "encoder/cs") in diff.modules.added
    added = {(row.source, row.target) for row in diff.added}
    assert {("en", "cs"), ("cs", "de"), ("cs", "fr")} <= added
    assert (("cs", "en") in added) == (kind == "nllb")
    # Only in NLLB does the decoder choose the target, so that French needs no data of its own.
    assert ("cs-fr may come out in the wrong language, since" in said.text) == (kind != "nllb")
    warn_once.cache_clear()
    for target in ("de", "fr"):
        assert Translator(run).translate("jedna dva", "cs", target, beam=1)
        warned = f"cs was never trained for {target}" in said.text
        assert warned == (target == "fr" and kind != "nllb")
    assert f"derived from `{kind}`" in (run.folder / "model/README.md").read_text()


def test_fine_tuning_scoring_merging_and_serving(corpus, public, tmp_path):
    own = public["t5"]
    data = {"valid": [], "new_pieces": {"de": 5}}
    whole = raymt.finetune(
        on(own, corpus, tmp_path / "whole", "de", data=data, train={"augment": 0.5})
    )
    assert raymt.diff(own.folder, whole).vocabularies.changed == ["imported"]
    tuned = raymt.finetune(on(own, corpus, tmp_path / "tuned", "de", train={"adapter": "law"}))
    czech = raymt.add_language(on(own, corpus, tmp_path / "cs", "cs"))
    merged = raymt.merge([tuned, czech], tmp_path / "merged")
    assert not any(raymt.diff(model, merged).affected for model in (own.folder, tuned, czech))
    for code, lines in (("en", SOURCES), ("de", Translator(own.folder).translate(SOURCES, *EN_DE))):
        (tmp_path / f"own.{code}").write_text("\n".join(lines), encoding="utf-8")
    (score,) = raymt.evaluate(own.folder, f"{tmp_path}/own.{{lang}}").directions
    assert (score.source, score.target, score.chrf) == (*EN_DE, 100)
    line = "one <b>two</b> %d"
    expected = Translator(merged).translate(line, "en", "fr")
    assert all(span in expected for span in ("<b>", "</b>", "%d"))
    with live_server.in_a_thread(merged) as client:
        assert client.translate(line, "en", "fr") == expected


def test_a_target_that_an_added_encoder_never_had_is_warned_of(corpus, public, tmp_path, said):
    czech = raymt.add_language(
        on(public["t5"], corpus, tmp_path / "cs", "cs", languages=["de", "cs"])
    )
    warning = "cs was never trained for fr"

    def tuned(adapter):
        train = {"adapter": adapter, "directions": ["cs-fr"]}
        return raymt.finetune(
            on(czech, corpus, tmp_path / adapter, "cs", languages=["fr", "cs"], train=train)
        )

    def warns(model, domain=None):
        warn_once.cache_clear()
        said.clear()
        raymt.export(model, "cs", "fr", tempfile.mkdtemp(dir=tmp_path), domain=domain)
        return warning in said.text

    law = tuned("law")
    assert warns(czech)
    assert warns(law)
    assert not warns(law, "law")
    assert not warns(tuned("direction"))
    warn_once.cache_clear()
    pinned = SimpleNamespace(open=lambda device: Translator(czech))
    options = LineOptions("cs", "fr", None, {"beam": 1})
    actor = parallel.Worker(pinned, options, "cpu", torch.get_num_threads())
    assert warning in " ".join(actor(parallel.Chunk(0, ["jedna"])).warnings)
    origin = StoredModel(czech).manifest.origin
    assert origin.lacks_prompt(("cs", "de"), [("cs", "cs")])  # denoising borrows German's prompt


def test_letters_that_the_vocabulary_lacks_are_copied_or_reported(public, monkeypatch):
    folder, log_probs = public["t5"].folder, HalfWeights.log_probs
    unknown = torch.tensor([StoredModel(folder).vocabulary("imported").special_ids.unk_id])

    def translated(line, score_of_unknown):
        def changed(half, outputs):
            return log_probs(half, outputs).index_fill(1, unknown, score_of_unknown)

        monkeypatch.setattr(HalfWeights, "log_probs", changed)
        translator = Translator(folder)
        return translator.translate(line, "en", "de", beam=1), translator.repaired_lines

    assert "Muñoz" in translated("one Muñoz two", -99.0)[0]
    assert translated("one two", -99.0)[1] == 0
    assert translated("one two", 0.0)[1] == 1


@pytest.mark.parametrize(
    ("source", "parts", "expected"),
    [
        ("one two", ["eins ", "ber"], "eins Über"),
        ("one fñnf", ["eins f", "nf"], "eins fñnf"),
        ("one two", ["eins s", "chs"], "eins sechs"),
    ],
)
def test_an_unknown_piece_is_replaced_by_a_letter(public, source, parts, expected):
    translator = Translator(public["t5"].folder)
    engine = translator._engine
    vocabulary = engine.vocabularies(EN_DE)[1]
    (output,) = vocabulary.encode(["ж".join(parts)])
    assert vocabulary.special_ids.unk_id in output
    engine.search = lambda _, sources, __: [[(0.0, output)] for _ in sources]
    engine.score = lambda _, pairs: [
        [float(vocabulary.decode(target) == expected.lower())] for _, target in pairs
    ]
    assert translator.translate(source, *EN_DE) == expected


def test_an_adapter_in_a_post_norm_model_is_not_exported(corpus, public, tmp_path):
    tree = on(public["marian"], corpus, tmp_path / "run", "de", train={"adapter": "direction"})
    with pytest.raises(RaymtError, match="cannot express adapters"):
        raymt.export(raymt.finetune(tree), *EN_DE, tmp_path / "export")


def test_languages_get_their_ordinary_codes_or_those_that_are_asked_for(public, tmp_path):
    assert raymt.info(public["nllb"].folder).languages == ["de", "en", "fr", "zh", "zh-Hant", "ar"]
    assert Translator(public["tagged-marian"].folder).directions == [("en", "de"), ("en", "fr")]
    some = raymt.import_model(public["nllb"].source, tmp_path / "a", languages=["eng", "zho_Hant"])
    assert raymt.info(some).languages == ["eng", "zho_Hant"]
    for kind, codes in (("t5", "en,de,cs"), ("tagged-marian", "fr,de")):
        with pytest.raises(RaymtError, match=r"no direction between|Cannot tell which"):
            raymt.import_model(public[kind].source, tmp_path / "b", languages=codes.split(","))


@pytest.mark.parametrize(
    ("labels", "requested", "expected"),
    [
        ("pt pt_br pt_BR fr", "", {"pt": "pt", "pt_br": "pt-BR", "fr": "fr"}),
        ("pt pt_BR pt_PT", "pt-BR", {"pt_BR": "pt-BR"}),
        ("pt pt_br pt_BR", "pt_BR", {"pt_BR": "pt_BR"}),
        ("cmn_Hans cmn cmn_Hant", "", {"cmn_Hans": "zh", "cmn": "cmn", "cmn_Hant": "zh-Hant"}),
        ("cmn cmn_Hans", "zh", {"cmn_Hans": "zh"}),
        ("por pob", "", {"por": "pt", "pob": "pt-BR"}),
        ("por pob", "pt-BR", {"pob": "pt-BR"}),
    ],
)
def test_marian_labels_get_distinct_valid_codes(labels, requested, expected):
    codes = ordinary_codes(labels.split(), requested.split())
    assert codes == expected
    check_codes(list(codes.values()))


@pytest.mark.parametrize(
    ("languages", "direction"),
    [("en,fr", ("en", "fr")), ("nl,de", ("nl", "de")), ("nl,fr", ("nl", "fr")), ("de,en", EN_DE)],
)
def test_languages_override_those_that_a_fine_tune_inherited(
    public, tmp_path, languages, direction
):
    source = public["marian"].source
    model = raymt.import_model(source, tmp_path / "model", languages=languages.split(","))
    assert Translator(model).directions == [direction]


def test_imported_weights_are_as_readable_as_other_files(public):
    files = [path for path in public["t5"].folder.rglob("*") if path.is_file()]
    assert len({path.stat().st_mode for path in files}) == 1


def test_languages_share_one_cast_of_the_imported_weights(public, monkeypatch):
    monkeypatch.setattr(engines, "native_dtype", lambda _: torch.bfloat16)
    engine = ModelEngine(public["m2m"].folder, "cpu")
    halves = [half for leg in engine.directions for half in engine._leg_weights(leg)]
    assert {half.embedding.dtype for half in halves} == {torch.bfloat16}
    assert len({half.embedding.data_ptr() for half in halves}) == 1
    assert len({half.layers["0.feed_in.weight"].data_ptr() for half in halves}) == 2


def test_each_of_nllbs_languages_has_its_own_code_and_is_found_again():
    codes = ordinary_codes(FAIRSEQ_LANGUAGE_CODES, ())
    check_codes(known := list(codes.values()))
    assert [label for label in codes if resolve_language(label, known) != codes[label]] == []
    wanted = {"zho_Hant": "zh-TW", "zho_Hans": "zh", "gle_Latn": "Irish", "twi_Latn": "twi"}
    wanted |= {"pbt_Arab": "ps", "quy_Latn": "qu"}  # each is its macrolanguage's only member there
    assert ordinary_codes(codes, [*wanted.values(), "sr-Latn"]) == wanted


def test_another_spelling_of_an_imported_language_is_not_added(corpus, public, tmp_path):
    for code, own in (("eng_Latn", "en"), ("cs", "cs")):
        shutil.copy(corpus / f"train.{own}", tmp_path / f"train.{code}")
    tree = on(public["nllb"], tmp_path, tmp_path / "run", "cs", languages=["eng_Latn", "cs"])
    with pytest.raises(RaymtError, match="already has eng_Latn, and calls it en"):
        raymt.add_language(tree)
    assert raymt.plan(tree, ["languages=en,cs"]).action == "add-language"


def test_languages_that_share_a_vocabulary_are_detected(public, tmp_path):
    engine = ModelEngine(raymt.import_model(public["m2m"].source, tmp_path / "all"), "cpu")
    assert Detector(engine).rank("Das ist ein ganz gewöhnlicher Satz.")[0].language == "de"


@pytest.mark.parametrize("form", ["sharded", "legacy", "tokenizer.json"])
@pytest.mark.parametrize("kind", ["t5", "nllb"])
def test_other_forms_of_the_files_give_the_same_model(public, tmp_path, kind, form):
    own, source = public[kind], shutil.copytree(public[kind].source, tmp_path / "source")
    if form == "tokenizer.json":
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
        next(source.glob("*.model")).unlink()
    else:
        (source / "model.safetensors").unlink()
        if form == "sharded":
            own.model.save_pretrained(source, max_shard_size="20KB")
        else:
            torch.save(own.model.state_dict(), source / "pytorch_model.bin")
    folder = raymt.import_model(source, tmp_path / "model")
    for found, expected in zip(
        *(ours(f, SOURCES[::2], TARGETS[::2]) for f in (folder, own.folder)), strict=True
    ):
        assert found.equal(expected)


def test_bpe_merges_pass_through_pieces_that_the_dictionary_lacks(public, corpus, tmp_path):
    source = shutil.copytree(public["m2m"].source, tmp_path / "source")
    tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    lines = toy.lines(corpus / "train.en")[:20]
    used = {piece for line in lines for piece in tokeniser.tokenize(line)}
    ids = json.loads((source / "vocab.json").read_text())
    intermediate = [p for p in ids if p[1:] and p not in used and any(p in own for own in used)]
    assert len(intermediate) > 5
    renamed = {f"madeupword{n}" if piece in intermediate else piece: n for piece, n in ids.items()}
    toy.save(renamed, source / "vocab.json")
    model_directory = raymt.import_model(source, tmp_path / "model", languages=["en", "de"])
    inputs = public_models.encoded("m2m", source, lines, lines)
    assert_same_logits(model_directory, public["m2m"].model, inputs, lines, lines)
    # A final piece that the dictionary lacks is split, where transformers gives <unk>.
    vocabulary = StoredModel(model_directory).vocabulary("imported")
    encoded = vocabulary.encode([piece.lstrip("▁") for piece in intermediate])
    assert max(map(max, encoded)) < len(ids)


def test_a_dictionary_that_does_not_fit_the_tokeniser_is_refused(public, tmp_path):
    source = shutil.copytree(public["marian"].source, tmp_path / "source")
    ids = json.loads((source / "vocab.json").read_text())
    renamed = {p if p[0] == "<" or not p[1:] else f"{p}ж": n for p, n in ids.items()}
    toy.save(renamed, source / "vocab.json")
    with pytest.raises(RaymtError, match="most words would be unknown"):
        raymt.import_model(source, tmp_path / "model")


def test_a_cached_model_is_imported_offline(public, tmp_path):
    snapshot = tmp_path / "hub/models--toy--t5/snapshots" / ("a" * 40)
    shutil.copytree(public["t5"].source, snapshot)
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    toy.cli("import", "toy/t5", "-o", tmp_path / "model", env=env)
    assert not raymt.diff(public["t5"].folder, tmp_path / "model").modules.changed


def test_a_request_resolves_to_nllbs_language_in_the_right_script():
    languages = list(ordinary_codes(FAIRSEQ_LANGUAGE_CODES, ()).values())
    expected = {"ps": "pbt", "qu": "quy", "sr-Cyrl": "sr", "zh-TW": "zh-Hant", "deu_Latn": "de"}
    assert {code: resolve_model_language(code, languages) for code in expected} == expected
    with pytest.raises(RaymtError, match=r"no sr-Latn.*script Cyrl"):
        resolve_model_language("sr-Latn", languages)


class Mischief:
    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_bad_sources_are_refused_and_no_code_runs(public, tmp_path):
    source, output = shutil.copytree(public["t5"].source, tmp_path / "source"), tmp_path / "out"

    def refused(message):
        with pytest.raises(RaymtError, match=message):
            raymt.import_model(source, output)
        assert not output.exists()

    config = json.loads((source / "config.json").read_text())
    toy.save(config | {"d_ff": 41}, source / "config.json")
    refused("does not have the shape")
    (source / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    refused("git lfs pull")
    (source / "model.safetensors").unlink()
    refused("has no model.safetensors or pytorch_model.bin")
    (mischief := Mischief()).folder = str(tmp_path / "ran")
    torch.save({"shared.weight": mischief}, source / "pytorch_model.bin")
    refused("runs no code")
    assert not (tmp_path / "ran").exists()
    (source / "spiece.model").unlink()
    refused("has no tokeniser")
    toy.save(config | {"model_type": "bart"}, source / "config.json")
    assert "type 'bart'" in toy.cli("import", source, "-o", output, expect=2).stderr


@pytest.mark.slow
def test_the_real_t5_small(tmp_path):
    name = "google-t5/t5-small"
    try:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    except OSError:
        pytest.skip("needs Hugging Face")
    folder = raymt.import_model(name, tmp_path / "t5")
    sources, targets = (
        ["The house is small.", "Two dogs play in Plzeň."],
        ["Das Haus ist klein.", "Zwei Hunde."],
    )
    assert_same_logits(
        folder, model, public_models.encoded("t5", name, sources, targets), sources, targets
    )
    assert Translator(folder).translate(sources[0], "en", "de") == targets[0]
    translator = Translator(folder)
    assert translator.translate("Open the door.", "en", "de").startswith("Öffne")  # it has no Ö
    assert translator.repaired_lines == 1
    assert "Österreich" in translator.translate("She lives in Austria.", "en", "de")
    assert "cœur" in translator.translate("My heart is strong.", "en", "fr")
    assert "%s" in (output := translator.translate("could not fetch %s", "en", "de"))
    assert "nicht" in output
    assert "Łukasz" in translator.translate("Łukasz lives here.", "en", "de")
    assert "`apache-2.0`" in (folder / "README.md").read_text()
