"""Exports, in plain CTranslate2 and through raymt."""

import ctypes
import json
import logging
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import ctranslate2
import pytest
import sentencepiece
import torch
import toy

import raymt
from raymt import RaymtError, Translator
from raymt.cli.views.models import show_info
from raymt.data.batching import pad
from raymt.inference import export as loading
from raymt.model.forward import decode, encode
from raymt.records import content_hash
from raymt.storage.model_folder import StoredModel


@pytest.mark.parametrize(
    ("model", "direction"),
    [
        ({}, ("de", "fr")),  # zero-shot
        ({"architecture": "shared"}, ("en", "fr")),
        ({"architecture": "shared", "joint_vocabulary": False}, ("de", "fr")),
        ({"architecture": "pairwise"}, ("de", "en")),
        ({"architecture": "cpg", "coupled": True, "rank": 2}, ("de", "fr")),
        (
            {
                "encoder_sharing": ["group", "language"],
                "decoder_sharing": "all",
                "adapter_width": 4,
            },
            ("en", "fr"),
        ),
        (toy.VARIANTS["relative"] | {"decoder_sharing": "all", "adapter_width": 4}, ("en", "fr")),
        (toy.VARIANTS["post-norm"] | {"rotary": False, "tied_output": False}, ("en", "fr")),
    ],
    ids=[
        "modular",
        "shared",
        "shared-own-vocabularies",
        "pairwise",
        "cpg",
        "adapters",
        "relative",
        "post-norm",
    ],
)
def test_every_architecture_gives_the_same_pieces_and_scores(corpus, tmp_path, model, direction):
    """Half-trained, so that any slip in a weight or a position shows."""
    train = {"steps": 50, "warmup": 10, "directions": toy.ENGLISH_CENTRED, "bridge": "none"}
    model = {"encoder_layers": 2, "decoder_layers": 2, **model}
    run = raymt.train(toy.brief(corpus, tmp_path / "run", model=model, train=train))
    folder = raymt.export(run, *direction, tmp_path / "export")
    lines = toy.lines(corpus / f"test.{direction[0]}")
    ours, theirs = (Translator(path).translate(lines, *direction, beam=1) for path in (run, folder))
    assert ours == theirs

    model = StoredModel(run)
    halves = model.architecture.halves(direction)
    encoder, decoder = (model.architecture.weights(half, model.tensors) for half in halves)
    reading, writing = (model.vocabulary(half.vocabulary) for half in halves)
    ids = reading.encode(lines[:1]), writing.encode(ours[:1])
    source, target = (torch.from_numpy(pad(side)) for side in ids)
    backbone = model.architecture.backbone
    outputs = decode(backbone, decoder, encode(backbone, encoder, source), source != 0, target)
    logits = decoder.log_probs(outputs).index_fill(1, torch.tensor(writing.unwritable), -1e4)
    pieces = (
        [[v.pieces[i] for i in side[0]]] for v, side in zip((reading, writing), ids, strict=True)
    )
    (scored,) = ctranslate2.Translator(str(folder), intra_threads=1).score_batch(*pieces)
    expected = logits.log_softmax(1).gather(1, target.T)[:, 0].tolist()
    assert scored.log_probs == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "float"
    toy.cli("export", trained.folder, "--from", "en", "--to", "de", "-o", folder)
    return folder


def test_it_loads_without_raymt(exported):
    source, target = (
        sentencepiece.SentencePieceProcessor(str(exported / f"{side}.model"))
        for side in ("source", "target")
    )
    (result,) = ctranslate2.Translator(str(exported), intra_threads=1).translate_batch(
        [source.encode("one two nine", out_type=str)]
    )
    assert target.decode(result.hypotheses[0]) == "eins zwei neun"


@pytest.mark.skipif(not shutil.which("cc") or torch.cuda.is_available(), reason="needs cc, no GPU")
def test_on_a_gpu_cublas_12_is_loaded_from_pip_or_asked_for(
    exported, tmp_path, monkeypatch, caplog
):
    """The GPU is a stand-in that, like the real one, opens cuBLAS for its first product."""
    real, used = ctranslate2.Translator, []

    def translator(folder, device, **options):
        def translate_batch(*arguments, **settings):
            try:
                device == "cuda" and ctypes.CDLL("libcublas.so.12")
            except OSError:
                raise RuntimeError("Library libcublas.so.12 is not found") from None
            used.append(device)
            return real(folder, "cpu", intra_threads=1).translate_batch(*arguments, **settings)

        return mock.Mock(translate_batch=translate_batch)

    monkeypatch.setattr(ctranslate2, "Translator", translator)
    monkeypatch.setattr(loading, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(logging.getLogger("raymt"), "propagate", True)
    with pytest.raises(RaymtError, match="pip install nvidia-cublas-cu12"):
        Translator(exported, device="cuda")
    assert (Translator(exported).translate("one two six", "en", "de"), used[-1]) == (
        "eins zwei sechs",
        "cpu",
    )
    assert "pip install nvidia-cublas-cu12" in caplog.text

    (library := tmp_path / "nvidia/cublas/lib/libcublas.so.12").parent.mkdir(parents=True)
    linking = ["cc", "-shared", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "/dev/null"]
    subprocess.run(linking, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert Translator(exported).translate("one two six", "en", "de") == "eins zwei sechs"
    assert used[-1] == "cuda"


def test_a_link_to_an_empty_folder_is_followed(trained, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    raymt.export(trained, "en", "de", tmp_path / "link")
    assert raymt.Translator(tmp_path / "real").directions == [("en", "de")]


def test_int8_is_smaller_and_translates_line_for_line(trained, exported, tmp_path):
    small = raymt.export(trained, "en", "de", tmp_path, int8=True)
    positions = 2 * 1024 * 32 * 4  # which stay in fp32
    sizes = [(folder / "model.bin").stat().st_size - positions for folder in (small, exported)]
    assert sizes[0] < 0.5 * sizes[1]
    done = toy.cli(
        "translate", small, "--from", "en", "--to", "de", stdin=f"one two six\n\n{'x' * 3000}\n"
    )
    first, blank, long = done.stdout.splitlines()
    assert (first, blank, bool(long)) == ("eins zwei sechs", "", True)


def test_an_export_is_described(trained, exported, capsys):
    info, whole = raymt.info(exported), raymt.info(trained)
    assert (info.id, info.model, info.lineage) == (whole.id, whole.model, whole.lineage)
    assert (info.directions, info.export["int8"]) == (whole.directions[:1], False)
    names = ("decoder/de", "embedding/de", "embedding/en", "encoder/en")
    assert info.modules == {name: whole.modules[name] for name in names}
    assert info.vocabularies == {code: whole.vocabularies[code] for code in ("en", "de")}
    show_info(raymt.info(Path(__file__).parents[1] / "stored/format-1/export"))
    assert "Directions, unknown: en-de" in capsys.readouterr().out


def test_an_export_is_scored_on_its_own_translations(trained, exported, corpus, tmp_path):
    with pytest.raises(RaymtError, match="Give it with --data"):
        raymt.evaluate(exported)
    data = corpus / "test.{lang}"
    with pytest.raises(RaymtError, match="translates en-de only"):
        raymt.evaluate(exported, data, directions="de-en")
    (row,) = raymt.evaluate(exported, data, against=trained, save=tmp_path, beam=1).directions
    assert (row.source, row.target, row.kind) == ("en", "de", "supervised")
    assert row.bleu == row.against.bleu > 90
    lines = Translator(exported).translate(toy.lines(corpus / "test.en"), "en", "de", beam=1)
    assert toy.lines(tmp_path / "en-de.translation") == lines
    rows = raymt.evaluate(trained, directions="en-*", against=exported, beam=1).directions
    assert [bool(row.against) for row in rows] == [True, False]


def test_what_cannot_be_exported_or_served_is_refused(trained, exported, corpus, tmp_path):
    with pytest.raises(RaymtError, match="already exists"):
        raymt.export(trained, "en", "fr", exported)
    with pytest.raises(RaymtError, match="translates en-de only"):
        Translator(exported).translate("eins", "de", "en")
    with pytest.raises(RaymtError, match="is an export"):
        raymt.diff(exported, trained)
    for model, message in [
        ({"backbone": "lstm"}, "no LSTM"),
        ({"architecture": "pairwise"}, "de-en and en-fr"),
    ]:
        tree = toy.brief(
            corpus, tmp_path / message, model=model, train={"directions": toy.ENGLISH_CENTRED}
        )
        with pytest.raises(RaymtError, match=message):
            raymt.export(raymt.train(tree), "de", "fr", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def with_an_outside_file(text):
    record = json.loads(text.replace(b'"config.json', b'"../config.json'))
    return json.dumps(record | {"sha256": content_hash(record)}).encode()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.bin", lambda content: content[:-1], r"model\.bin is damaged"),
        ("target.model", None, r"target\.model is missing"),
        ("raymt.json", None, r"raymt\.json is missing"),
        (
            "raymt.json",
            lambda text: json.dumps(json.loads(text) | {"format": 1000}).encode(),
            "Upgrade",
        ),
        ("raymt.json", lambda text: text.replace(b'"en"', b'"fr"'), "not what its hash says"),
        ("raymt.json", with_an_outside_file, "unsafe"),
    ],
)
def test_a_damaged_export_is_refused_by_name(exported, tmp_path, file, change, message):
    path = shutil.copytree(exported, tmp_path / "copy") / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(RaymtError, match=message):
        Translator(path.parent)
