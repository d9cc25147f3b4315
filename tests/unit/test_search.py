"""Beam search and the Translator."""

import dataclasses
import json
import subprocess
import sys
from collections import Counter

import pytest
import ranks
import torch
import toy
from torch.utils._python_dispatch import TorchDispatchMode

import raymt
from raymt import RaymtError, Translator
from raymt.config.schema import DecodeSettings
from raymt.data.batching import pad
from raymt.inference import engines
from raymt.inference import search as searching
from raymt.inference.search import beam_search
from raymt.inference.text.sentences import cut
from raymt.model.forward import decode, encode
from raymt.storage.model_folder import StoredModel
from raymt.training.step import Step
from raymt.training.worker import Worker


def uncached_search(backbone, encoder, decoder, vocabulary, sentence, settings):
    """One sentence, one hypothesis at a time, decoding the whole prefix anew for every piece."""
    source = torch.from_numpy(pad([sentence]))
    states, cap = encode(backbone, encoder, source), 3 * source.shape[1] + 10
    beams, ended, banned = [(0.0, [])], [], set(vocabulary.unwritable)
    eos_id, mask = vocabulary.special_ids.eos_id, source != 0
    for length in range(1, cap + 1):
        candidates = []
        for score, prefix in beams:
            target = torch.tensor([[*prefix, eos_id]])
            output = decode(backbone, decoder, states, mask, target)[-1]
            blank = set(prefix) <= set(vocabulary.invisible)
            for piece, logp in enumerate((decoder.output @ output).log_softmax(0).tolist()):
                if blank and length == cap - 1 and piece in vocabulary.invisible:
                    continue
                if piece not in banned and (not blank if piece == eos_id else length < cap):
                    candidates.append((score + logp, [*prefix, piece]))
        candidates.sort(reverse=True)
        penalty = length**settings.length_penalty
        ended += [(s / penalty, p[:-1]) for s, p in candidates[: settings.beam] if p[-1] == eos_id]
        beams = [candidate for candidate in candidates if candidate[1][-1] != eos_id][
            : settings.beam
        ]
        if not beams or (len(ended) >= settings.beam and max(ended)[0] >= beams[0][0] / penalty):
            break
    return max(ended)[1]


@pytest.fixture(scope="module", params=["transformer", "lstm"])
def unsure(request, corpus, tmp_path_factory):
    """A half-trained en-de model, so that beams really compete."""
    model = {"backbone": request.param, "decoder_layers": 2}
    tree = toy.config(
        corpus, tmp_path_factory.mktemp("unsure"), languages=["en", "de"], model=model
    )
    worker = Worker(toy.plan_of(tree), ranks.alone())
    for number in range(25):
        Step(worker, number).run()
    encoder, decoder = (
        worker.architecture.weights(half, lambda name: worker.modules[name].tensors)
        for half in worker.architecture.halves(("en", "de"))
    )
    sentences = worker.vocabulary("en").encode(["two", *toy.lines(corpus / "test.en")[:6]])
    return worker.backbone, encoder, decoder, worker.vocabulary("de"), sentences


def search(backbone, encoder, decoder, vocabulary, sentences, settings):
    source = torch.from_numpy(pad(sentences))
    states = encode(backbone, encoder, source)
    found = beam_search(backbone, decoder, vocabulary, states, source != 0, settings)
    return [outputs[0][1] for outputs in found]


@pytest.mark.parametrize("settings", [DecodeSettings(1), DecodeSettings(4), DecodeSettings(3, 0.3)])
def test_cached_search_agrees_with_an_uncached_one(unsure, settings):
    *model, sentences = unsure
    expected = [uncached_search(*model, sentence, settings) for sentence in sentences]
    assert search(*model, sentences, settings) == expected


@pytest.mark.parametrize(
    "settings", [DecodeSettings(1), DecodeSettings(4), DecodeSettings(3, no_repeat=2)]
)
def test_a_gpus_search_gives_the_same_outputs_and_seldom_waits(unsure, settings, monkeypatch):
    backbone, encoder, decoder, vocabulary, sentences = unsure
    source = torch.from_numpy(pad(sentences))
    states, waits, decode_one = encode(backbone, encoder, source), [], backbone.decode

    class Waits(TorchDispatchMode):
        """Notes the operations whose result or shape the host needs at once."""

        def __torch_dispatch__(self, function, _, arguments, options=None):
            name = function.overloadpacket.__name__
            indices = arguments[1] if name in ("index", "index_put_") else ()
            masked = any(index is not None and index.dtype == torch.bool for index in indices)
            waits[-1] |= masked or name in ("_local_scalar_dense", "nonzero")
            return function(*arguments, **options or {})

    expected = beam_search(backbone, decoder, vocabulary, states, source != 0, settings)
    monkeypatch.setitem(searching._LOOK_EVERY, "cpu", every := searching._LOOK_EVERY["cuda"])
    monkeypatch.setattr(backbone, "decode", lambda *a: waits.append(False) or decode_one(*a))
    waits.append(False)
    with Waits():
        found = beam_search(backbone, decoder, vocabulary, states, source != 0, settings)
    assert waits[1:] == ([False] * (every - 1) + [True]) * (len(waits) // every)
    for ours, theirs in zip(found, expected, strict=True):
        assert [ids for _, ids in ours] == [ids for _, ids in theirs]
        assert [s for s, _ in ours] == pytest.approx([s for s, _ in theirs], abs=1e-5)


def test_a_translator_in_bf16_gives_nearly_the_same_text(trained, corpus, monkeypatch):
    lines = toy.lines(corpus / "test.en")
    expected = Translator(trained).n_best(lines, "en", "de", 1)
    monkeypatch.setattr(engines, "native_dtype", lambda _: torch.bfloat16)
    found = Translator(trained).n_best(lines, "en", "de", 1)
    assert found != expected  # the scores
    assert sum(a["text"] == b["text"] for (a,), (b,) in zip(found, expected, strict=True)) >= 38


@pytest.mark.parametrize("favourite", ["</s>", "▁", "<0x0A>", "<unk>"])
def test_a_model_that_favours_saying_nothing_still_says_something(unsure, favourite):
    backbone, encoder, decoder, vocabulary, sentences = unsure
    width, output = decoder.output.shape[1], decoder.output.clone()
    output[vocabulary.pieces.index(favourite)] = 2.0
    layers = {**decoder.layers, "norm.weight": torch.zeros(width), "norm.bias": torch.ones(width)}
    rigged = dataclasses.replace(decoder, layers=layers, output=output)
    for ids in search(backbone, encoder, rigged, vocabulary, sentences, DecodeSettings(2)):
        text = vocabulary.decode(ids)
        assert text.strip()
        assert "\n" not in text


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_run_of_pieces_comes_twice(unsure, size):
    """The decoder is rigged to love one word, and to hate ending."""
    backbone, encoder, decoder, vocabulary, sentences = unsure
    width, output = decoder.output.shape[1], decoder.output.clone()
    output[vocabulary.pieces.index("▁drei")], output[decoder.ids.eos_id] = 2.0, -2.0
    layers = {**decoder.layers, "norm.weight": torch.zeros(width), "norm.bias": torch.ones(width)}
    model = (
        backbone,
        encoder,
        dataclasses.replace(decoder, layers=layers, output=output),
        vocabulary,
    )

    def most_often(ids, size):
        return max(Counter(tuple(ids[i : i + size]) for i in range(len(ids) - size + 1)).values())

    assert most_often(search(*model, sentences[:1], DecodeSettings(2))[0], size) > 1
    for ids in search(*model, sentences, DecodeSettings(2, no_repeat=size)):
        assert most_often(ids, size) == 1
        assert size == 1 or most_often(ids, size - 1) > 1


def test_n_best_lists(trained):
    translator, lines = Translator(trained), ["one two three", "", "one two six. " * 5]
    short, blank, long = translator.n_best(lines, "en", "de", 4)
    assert blank == [{"text": "", "score": 0}]
    for found, best in zip(
        (short, long), translator.translate(lines[::2], "en", "de"), strict=True
    ):
        assert len({item["text"] for item in found}) == 4
        assert found[0]["text"] == best
        assert 0 > found[0]["score"] >= found[1]["score"] >= found[2]["score"] >= found[3]["score"]
    arguments = trained.folder, "--from=en", "--to=de", "--n-best=4"
    assert json.loads(toy.cli("translate", *arguments, stdin=lines[0]).stdout) == {
        "translations": short
    }


def test_line_for_line(trained):
    translator = Translator(trained)
    lines = ["one two three", "", " ", "four\u2028five\0six"]
    expected = ["eins zwei drei", "", " ", "vier fünf sechs"]
    assert translator.translate(lines, "en", "de") == expected
    assert translator.translate(iter(lines), "en", "de", via="fr", beam=1) == expected
    assert translator.translate("one two three", source="en", target="de") == "eins zwei drei"
    assert translator.translate([], "en", "de") == []


def test_neighbours_change_nothing(trained, corpus):
    translator, lines = Translator(trained), ["two", "xyz", *toy.lines(corpus / "test.en")[:5]]
    alone = [translator.translate(line, "en", "fr") for line in lines]
    assert translator.translate([*lines, "seven two " * 15], "en", "fr")[:-1] == alone


def test_long_lines_are_split_and_nothing_is_cut(trained):
    vocabulary = StoredModel(trained).vocabulary("en")
    for line in ("鹅a" * 2500, "one two " * 300 + "six"):
        parts = cut(vocabulary.encode([line])[0], vocabulary.pieces, 32)
        assert max(map(len, parts)) <= 32
        assert "".join(map(vocabulary.decode, parts)).replace(" ", "") == line.replace(" ", "")
    translator = Translator(trained)
    once = translator.translate("Six two three four.", "en", "de")
    assert translator.translate("Six two three four. " * 40, "en", "de") == f"{once} " * 40
    assert translator.translate("x" * 5000, "en", "de")


def test_only_the_needed_modules_are_read(trained, monkeypatch):
    read, original = [], StoredModel.tensors
    monkeypatch.setattr(
        StoredModel, "tensors", lambda m, name: read.append(name) or original(m, name)
    )
    translator = Translator(trained)
    for _ in range(2):
        translator.translate(["eins"], "de", "fr")
    assert sorted(read) == ["decoder/fr", "embedding/de", "embedding/fr", "encoder/de"]


def test_translating_imports_neither_ray_nor_mlflow(trained):
    program = (
        "import raymt, sys; raymt.Translator(sys.argv[1]).translate('one', 'en', 'de');"
        "assert not {'ray', 'mlflow', 'deepspeed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, trained], check=True)


def test_a_half_that_was_never_trained_is_refused(corpus, tmp_path):
    translator = Translator(
        raymt.train(toy.brief(corpus, tmp_path, train={"directions": ["en-de"]}))
    )
    assert translator.directions == [("en", "de")]
    for pair, message in {
        ("de", "en"): "the encoder of de was never trained",
        ("en", "fr"): "the decoder of fr was never trained",
        ("en", "xx"): "The languages are: en, de, fr",
    }.items():
        with pytest.raises(RaymtError, match=message):
            translator.translate(["a"], *pair)


def test_awkward_language_codes_work(corpus, tmp_path):
    codes = {"to": "en", "pt-BR": "de", "no": "fr", "training": "cs"}
    for code, actual in codes.items():
        (tmp_path / f"train.{code}").write_bytes((corpus / f"train.{actual}").read_bytes())
    directions = ["pt-BR-to", "no-training", "no-to"]
    run = raymt.train(
        toy.brief(
            tmp_path, tmp_path / "run", languages=list(codes), train={"directions": directions}
        )
    )
    assert Translator(run).translate("eins", "pt-BR", "training")
