"""`raymt serve` as a process: its address, its log, its errors, and how it stops."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import permutations
from pathlib import Path

import httpx
import pytest
import toy
from live_server import as_a_command, until

from raymt import RaymtError
from raymt.cli.serve import serve
from raymt.serving.copies import ModelCopies
from raymt.serving.metrics import Metrics
from raymt.serving.pipelines import build_pipelines
from raymt.serving.settings import ServerSettings

ROOT = Path(__file__).parents[2]
LINES = [" ".join(words) for words in permutations(toy.WORDS["en"], 4)]


def test_it_drains_on_sigterm_and_logs_no_text(trained, tmp_path):
    log, options = tmp_path / "log", ["--access-log", "--max-characters", 10**6, "--drain", 60]
    scratch = os.environ | {"TMPDIR": str(tmp_path)}
    with (
        as_a_command(trained.folder, log, *options, env=scratch) as (process, server),
        ThreadPoolExecutor() as pool,
    ):
        fields = {"q": "one Zebedee " * 300, "source": "en", "target": "de", "api_key": "Zebedee"}
        assert server.post("/translate", params=fields).is_success
        assert server.ask("Zebedee", "Zebedee").status_code == 400
        assert server.get("/Zebedee").status_code == 404
        unit = "<trans-unit id='1'><source>one</source></trans-unit>"
        xliff = f"<xliff><file source-language='cs-Zebedee'><body>{unit}</body></file></xliff>"
        assert server.get(
            server.upload("Zebedee.xlf", xliff).json()["translatedFileUrl"]
        ).is_success

        answer = pool.submit(server.translate, "\n".join(LINES[:1000]))
        until(lambda: server.metric("open_requests"))
        process.send_signal(signal.SIGTERM)
        assert len(answer.result().split("\n")) == 1000
        assert process.wait(60) == 0
        with pytest.raises(httpx.TransportError):
            server.get("/health")
    said = log.read_text()
    assert " at http://127.0.0.1:" in said and "/translate 400" in said
    assert not any(word in said for word in ("Zebedee", "Warning", "Traceback"))
    assert not list(tmp_path.glob("raymt-serve-*"))


def test_an_anonymous_public_server_answers_what_it_cannot_finish(trained, tmp_path):
    log, options = tmp_path / "log", ["--host", "0.0.0.0", "--allow-anonymous", "--drain", 0]
    with (
        as_a_command(trained.folder, log, *options) as (process, server),
        ThreadPoolExecutor() as pool,
    ):
        files = {"a.txt": "\n".join(LINES), "a.md": "[" * 1_900_000}  # which takes minutes to parse
        answers = [pool.submit(server.upload, *file) for file in files.items()]
        until(lambda: server.metric("open_requests") == 2)
        process.send_signal(signal.SIGINT)
        assert [answer.result().status_code for answer in answers] == [503, 503]
        assert process.wait(60) == 0
    assert "Traceback" not in log.read_text()


def limit_file_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_stalled_connections_are_evicted_or_time_out(trained, tmp_path):
    log = tmp_path / "log"
    with (
        as_a_command(trained.folder, log, preexec_fn=limit_file_descriptors) as (_, server),
        ExitStack() as stack,
    ):
        address = ("127.0.0.1", server.base_url.port)
        partial_headers = b"POST /translate HTTP/1.1\r\nHost: localhost\r\n"
        for prefix in (partial_headers + b"Content-Length: 9\r\n\r\n", b"", partial_headers):
            for _ in range(200):
                stalled = stack.enter_context(socket.create_connection(address, timeout=30))
                stalled.sendall(prefix)
        assert server.translate("one two three") == "eins zwei drei"

        idle, reused = (stack.enter_context(closing(HTTPConnection(*address))) for _ in range(2))
        for connection in (idle, reused):
            connection.request("GET", "/health")
            connection.getresponse().read()
        reused.sock.sendall(partial_headers)
        reused.sock.settimeout(30)
        for client_socket in (stalled, reused.sock):
            with suppress(ConnectionResetError):
                assert client_socket.recv(1) == b""
        idle.request("GET", "/health")  # the header timeout does not apply between requests
        assert idle.getresponse().status == 200
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_requests": 0}, "--max-requests must be above 0"),
        ({"api_key": " "}, "The API key is empty"),
        ({"host": "0.0.0.0"}, "Set RAYMT_API_KEY, or pass --allow-anonymous"),
        ({"host": "0"}, "Set RAYMT_API_KEY, or pass --allow-anonymous"),
        ({"replicated": True}, "--replicated needs --download-folder"),
        ({"module_memory": 0.01}, "Set --module-memory to at least 1"),
        ({"download_folder": os.devnull}, "Cannot write to the download folder"),
        ({"beam": 0}, "The beam"),
        ({"split": "yes"}, "split cannot be"),
        ({"glossary": "no-such-file.csv"}, "Cannot read the glossary"),
        ({"model": "no-such-run"}, "is not a folder"),
    ],
)
def test_bad_options(trained, options, cause):
    with pytest.raises(RaymtError, match=cause):
        serve(**{"model": str(trained.folder), "port": 0} | options)


def test_a_glossary_that_is_unreadable_for_one_of_its_languages_is_refused(tmp_path):
    directions = list(permutations(["en", "de", "fr"], 2))
    (table := tmp_path / "terms.csv").write_text(f"en,de,fr\nseven,Acme,{'x' * 300}\n")
    for code, content in {"en": b"five", "de": b"Acme", "fr": b"\xe9t\xe9"}.items():
        (tmp_path / f"words.{code}").write_bytes(content)
    for path, cause in ((table, "over 200 characters"), (tmp_path / "words.{lang}", "words.fr")):
        with pytest.raises(RaymtError, match=cause):
            build_pipelines(ServerSettings("model", glossary=str(path)), directions)


def test_a_damaged_model_a_taken_port_and_a_missing_extra(trained, tmp_path, monkeypatch):
    model = shutil.copytree(trained.folder / "model", tmp_path / "model")
    (model / "modules/encoder/fr.safetensors").unlink()
    with pytest.raises(RaymtError, match=f"{model}/modules/encoder/fr.safetensors is missing"):
        serve(str(model), port=0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RaymtError, match="--port"):
        serve(str(trained.folder), port=taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(RaymtError, match=r"needs uvicorn.*pip install 'raymt\[serve\]'"):
        serve(str(trained.folder))


def test_the_copy_that_a_killed_server_left_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    running = ModelCopies()
    (in_use,) = tmp_path.iterdir()
    (left := tmp_path / "raymt-serve-killed").mkdir()
    for folder in (in_use, left):
        os.utime(folder, (0, 0))
    ModelCopies().close()
    assert list(tmp_path.iterdir()) == [in_use]
    running.close()


def test_the_guide_has_the_limits_and_the_metrics():
    guide = (ROOT / "docs/guides/serving.md").read_text()
    limits = dict(re.findall(r"^\| `--(max-\w+)` \| (\d+)", guide, re.MULTILINE))
    defaults = {name: own for name, own in vars(ServerSettings).items() if name.startswith("max_")}
    assert {name.replace("-", "_"): int(own) for name, own in limits.items()} == defaults
    names = {family.name for family in Metrics().registry.collect()}
    documented = re.findall(r"^\| `(raymt_\w+?)(?:_total|_info)?`", guide, re.MULTILINE)
    assert set(documented) == {name for name in names if name.startswith("raymt_")}


@pytest.mark.slow
def test_the_benchmark_loses_no_request_in_an_overload_or_a_swap(trained, corpus, tmp_path):
    sizes = "--sentences 100 --turns 1 --seconds 1".split()
    places = [trained.folder, "--data", corpus / "train.{lang}", "--output", tmp_path]
    command = [sys.executable, "-m", "benchmarks.serving", *places, *sizes]
    subprocess.run(command, check=True, cwd=ROOT)
    results = json.loads((tmp_path / "serving.json").read_text())
    assert results["throughput"]["percent_same_text"] == 100
    assert results["overload"]["translated"] and results["swap"]["requests"]
    assert results["overload"]["failed"] == results["swap"]["failed"] == 0
    assert results["swap"]["modules_loaded"] == 1
