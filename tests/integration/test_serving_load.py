"""The server batches across clients, keeps within its limits, and swaps models under load."""

import json
import shutil
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, islice

import pytest
import toy
from live_server import Brake, in_a_thread, until
from mlflow import MlflowClient

import raymt
from raymt.serving.batcher import BATCH_TOKENS, Batcher
from raymt.serving.copies import ModelCopies
from raymt.serving.engine import ServedEngine
from raymt.serving.translation import RequestTranslator
from raymt.storage.model_folder import StoredModel

ENGLISH, GERMAN = "two three seven eight twelve", "zwei drei sieben acht zwölf"
FRENCH = "deux trois sept huit douze"
MODULE = "modules/decoder/fr.safetensors"


def sentences(count, words=5):
    return [" ".join(own) for own in islice(combinations(toy.WORDS["en"], words), count)]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as threads:
        yield threads


@pytest.fixture
def brake(monkeypatch):
    brake = Brake(monkeypatch)
    yield brake
    brake.let_through()


@pytest.fixture
def queued(monkeypatch):
    """Return a function that counts the jobs in the queue of the newest server."""
    batchers, start = [], Batcher.__init__
    monkeypatch.setattr(Batcher, "__init__", lambda *a: batchers.append(a[0]) or start(*a))
    return lambda: len(batchers[-1]._jobs)


def test_waiting_clients_share_batches_by_length(trained, brake, queued, pool, monkeypatch):
    short, long = sentences(7, words=3), sentences(6, words=6)
    lines = [line for pair in zip(short[1:], long, strict=True) for line in pair]
    pieces = StoredModel(trained).vocabulary("en").encode(short[1:])
    monkeypatch.setitem(BATCH_TOKENS, "cpu", 5 * sum(len(own) + 1 for own in pieces))
    with in_a_thread(trained.folder) as server:
        answers = []
        for line in (short[0], *lines):
            answers.append(pool.submit(server.translate, line))
            until(lambda: brake.batches and queued() == len(answers))
        brake.let_through()
        expected = raymt.Translator(trained).translate([short[0], *lines], "en", "de")
        assert [answer.result() for answer in answers] == expected
    assert sorted(map(list, brake.batches[1])) == sorted(pieces)


def test_a_source_for_several_targets_is_encoded_once(trained):
    with in_a_thread(trained.folder) as server:
        assert [server.translate(ENGLISH, "en", code) for code in ("de", "fr")] == [GERMAN, FRENCH]
        assert server.metric("sentences_total") == 2
        assert server.metric("encoded_sentences_total") == 1


def test_a_huge_request_lets_others_pass_and_ends_when_it_is_left(trained, brake, queued, pool):
    body = json.dumps({"q": "\n".join(sentences(700)), "source": "en", "target": "de"})
    with in_a_thread(trained.folder, max_characters=10**6) as server:
        with socket.create_connection(("127.0.0.1", server.base_url.port)) as huge:
            head = f"POST /translate HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
            huge.sendall((head + body).encode())
            until(lambda: brake.batches)
            same = pool.submit(server.translate, ENGLISH)
            until(lambda: queued() == 2)
            other = pool.submit(server.translate, ENGLISH, "en", "fr")
            until(lambda: queued() == 3)
            brake.let_through(3)
            assert (same.result(), other.result()) == (GERMAN, FRENCH)
            until(lambda: len(brake.batches) == 4)
        until(lambda: not server.metric("open_requests"))
        brake.let_through()
        assert server.translate("one two six") == "eins zwei sechs"
        assert len(brake.batches) == 5 and sum(map(len, brake.batches)) < 600
        assert server.metric("requests_total", status="499") == 1


def test_a_full_server_refuses_and_large_requests_cannot_fill_it(trained, brake, pool):
    large = "\n".join([ENGLISH] * 100)
    with in_a_thread(trained.folder, max_requests=4) as server:
        answers = [pool.submit(server.translate, large)]
        until(lambda: brake.batches)
        assert server.ask(large).status_code == 429
        answers += [pool.submit(server.translate, ENGLISH) for _ in range(3)]
        until(lambda: server.metric("open_requests") == 4)
        refused = server.ask(ENGLISH)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.get("/health").is_success and server.get("/ready").is_success
        brake.let_through()
        assert {answer.result().split("\n")[-1] for answer in answers} == {GERMAN}
        assert server.translate(ENGLISH) == GERMAN


def test_few_huge_files_are_open_at_once(trained, brake, pool):
    large, huge = ("\n".join([ENGLISH] * count) for count in (100, 4000))
    with in_a_thread(trained.folder, max_requests=32) as server:
        answers = [pool.submit(server.upload, "a.txt", huge)]
        until(lambda: brake.batches)
        assert server.upload("a.txt", huge).status_code == 429
        answers.append(pool.submit(server.upload, "a.txt", large))
        until(lambda: server.metric("open_requests") == 2)
        brake.let_through()
        assert all(answer.result().is_success for answer in answers)


@pytest.mark.parametrize("part", [(ServedEngine, "search"), (RequestTranslator, "translate")])
def test_a_failure_is_logged_without_the_text_and_the_server_goes_on(trained, part, said):
    with in_a_thread(trained.folder) as server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*part, lambda *_: {}[ENGLISH])
            assert server.ask(ENGLISH).status_code == 500
        assert server.translate(ENGLISH) == GERMAN
    assert "KeyError" in said.text and ENGLISH not in said.text


def test_modules_load_on_demand_within_the_limit(trained):
    stored = StoredModel(trained)
    sizes = [sum(map(stored.architecture.size, stored.modules_of(d))) for d in stored.directions]
    with in_a_thread(trained.folder, module_memory=(4 * max(sizes) + 1) / 1e6) as server:
        assert server.metric("module_bytes") == 0
        for source, target, text, expected in [
            *[("en", "de", ENGLISH, GERMAN)] * 2,
            ("en", "fr", ENGLISH, FRENCH),
            ("fr", "de", FRENCH, GERMAN),
        ]:
            assert server.translate(text, source, target) == expected
            assert 0 < server.metric("module_bytes") <= 4 * max(sizes)
        assert server.metric("module_loads_total", module="encoder/en") == 1
        assert server.metric("module_loads_total", module="decoder/de") == 2


@pytest.fixture(scope="module")
def extended(trained, corpus, tmp_path_factory):
    """The trained model, with Czech added."""
    output, base = tmp_path_factory.mktemp("added") / "cs", str(trained.folder)
    tree = toy.brief(corpus, output, base=base, languages=["en", "cs"], train={"bridge": "none"})
    return raymt.add_language(tree).folder / "model"


@pytest.fixture
def served(trained, tmp_path, monkeypatch):
    """A copy of the trained model, which a test may overwrite."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    yield shutil.copytree(trained.folder / "model", tmp_path / "served")
    assert not list((tmp_path / "tmp").glob("raymt-serve-*"))


def test_a_language_is_added_under_load(served, extended, pool, tmp_path):
    stop = threading.Event()

    def keep_asking():
        answers = {server.translate(ENGLISH)}
        while not stop.is_set():
            answers.add(server.translate(ENGLISH))
        return answers

    with in_a_thread(served, watch=0.02) as server:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            until(lambda: server.metric("sentences_total"))
            assert server.ask(ENGLISH, "en", "cs").status_code == 400
            shutil.rmtree(served)
            shutil.copytree(extended, served)
            until(lambda: server.model() == StoredModel(extended).manifest.id)
            expected = raymt.Translator(extended).translate(ENGLISH, "en", "cs")
            assert server.translate(ENGLISH, "en", "cs") == expected
        finally:
            stop.set()
        assert [client.result() for client in clients] == [{GERMAN}] * 3
        assert server.get("/languages").json()[-1]["zero_shot"] == ["de", "fr"]
        assert {sample.value for sample in server.samples("module_loads_total")} == {1}
        until(lambda: len(list(tmp_path.glob("tmp/raymt-serve-*/*"))) == 1)


def test_a_damaged_version_is_refused_until_it_is_mended(served, extended, said):
    with in_a_thread(served, watch=0.02) as server:
        old = server.model()
        (served / MODULE).write_bytes(b"cut short")
        shutil.copytree(extended, served, dirs_exist_ok=True, ignore=lambda *_: ["fr.safetensors"])
        until(lambda: "decoder/fr.safetensors is damaged" in said.text)
        assert server.translate(ENGLISH, "en", "fr") == FRENCH  # which was not yet loaded
        assert server.model() == old and server.metric("model_refusals_total")
        shutil.copy(extended / MODULE, served / MODULE)
        until(lambda: server.model() != old)


def test_an_alias_is_followed_from_a_model_to_exports(served, trained, tmp_path, monkeypatch, said):
    shutil.copy(trained.folder.parent / "mlflow.db", tmp_path)  # quicker than making one
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    exports = [raymt.export(served, "en", code, tmp_path / code) for code in ("de", "fr")]
    (damaged := shutil.copytree(served, tmp_path / "damaged")).joinpath(MODULE).write_bytes(b"")
    store = MlflowClient(uri)
    store.create_registered_model("toy")
    for folder in (served, damaged, *exports):
        store.create_model_version("toy", str(folder))
    store.set_registered_model_alias("toy", "live", "1")
    with in_a_thread("models:/toy@live", watch=0.05) as server:
        store.set_registered_model_alias("toy", "live", "2")
        until(lambda: "toy/2 cannot be used" in said.text)
        assert server.translate(ENGLISH, "en", "fr") == FRENCH
        for swaps, (target, expected) in enumerate([("de", GERMAN), ("fr", FRENCH)], 1):
            store.set_registered_model_alias("toy", "live", str(2 + swaps))
            until(lambda swaps=swaps: server.metric("model_swaps_total") == swaps)
            assert server.get("/languages").json()[0]["targets"] == [target]
            assert server.translate(ENGLISH, "en", target) == expected
        assert server.metric("model_refusals_total") == 1


def test_a_run_is_followed_and_a_checkpoint_is_opened_once(corpus, tmp_path, monkeypatch):
    run = tmp_path / "run"
    tree = toy.brief(corpus, run, languages=["en", "de"], train={"checkpoint_every": 2})
    toy.interrupt(tree, 3)
    opened, take = [], ModelCopies.take
    monkeypatch.setattr(ModelCopies, "take", lambda *a: opened.append(a[0]) or take(*a))
    (first,) = (run / "checkpoints").iterdir()
    with in_a_thread(first, watch=0.01) as fixed, in_a_thread(run, watch=0.01) as following:
        expected = raymt.Translator(first).translate(ENGLISH, "en", "de")
        assert fixed.translate(ENGLISH) == following.translate(ENGLISH) == expected
        assert len(opened) == 2
        toy.interrupt(tree, 5)
        until(lambda: following.metric("model_swaps_total"))
        final = raymt.train(tree)
        until(lambda: following.model() == StoredModel(final).manifest.id)
        shutil.rmtree(run / "checkpoints", ignore_errors=True)
        assert fixed.translate(ENGLISH) == expected


def test_an_open_request_ends_on_its_own_version(served, corpus, brake, pool, tmp_path):
    other = raymt.train(toy.brief(corpus, tmp_path / "other", languages=["en", "de"]))
    (link := tmp_path / "current").symlink_to(served)
    with in_a_thread(link, watch=0.02) as server:
        answer = pool.submit(server.translate, ENGLISH)
        until(lambda: brake.batches)
        (tmp_path / "next").symlink_to(other.folder)
        (tmp_path / "next").replace(link)
        shutil.rmtree(served)
        until(lambda: server.metric("model_swaps_total"))
        brake.let_through()
        assert answer.result() == GERMAN
        until(lambda: server.metric("module_bytes") == 0)  # the old modules are freed
        expected = raymt.Translator(other).translate(ENGLISH, "en", "de")
        assert server.translate(ENGLISH) == expected != GERMAN
