"""The command line as a process: its imports, pipes, files, terminal and exit codes."""

import functools
import gzip
import hashlib
import http.server
import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import toy

from raymt import RaymtError
from raymt.data.download import Dataset, download


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *toy.command(*arguments)[1:]],
        capture_output=True,
        text=True,
    )
    return done, {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    done, modules = imported_by("--help")
    assert "add-language" in done.stdout
    assert "typer" in modules
    assert not modules & {"torch", "ray", "mlflow", "numpy"}


def test_mistakes_are_reported_before_ray_is_even_imported(corpus, tmp_path):
    (tmp_path / "valid.en").write_text("a\nb\n")
    (tmp_path / "valid.de").write_bytes(b"ok\ncaf\xe9\n")
    tree = toy.config(corpus, tmp_path / "run", data={"valid": [str(tmp_path / "valid.{lang}")]})
    done, modules = imported_by("train", toy.save(tree, tmp_path / "c.yaml"), "cluster.workers=2")
    assert done.returncode == 2
    assert "valid.de, line 2" in done.stderr
    assert "Traceback" not in done.stderr
    assert "torch" in modules
    assert "ray" not in modules
    assert not (tmp_path / "run").exists()


def test_translate_answers_before_the_pipe_closes(trained):
    command = toy.command("translate", trained.folder, "--from", "en", "--to", "de")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        process.stdin.write(b"one two three\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"eins zwei drei\n"
        assert process.communicate(b"\n \nfour five six")[0].decode() == "\n \nvier fünf sechs\n"
        watchdog.cancel()


def test_translate_files(trained, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    arguments = ["translate", trained.folder, "--from", "en", "--to", "de", "-i", source, "-o"]
    source.write_bytes(gzip.compress(b""))
    toy.cli(*arguments, target)
    assert target.read_text() == ""
    target.write_text("earlier work")
    source.write_bytes(gzip.compress(b"one\n\xff"))
    assert "line 2" in toy.cli(*arguments, target, expect=2).stderr
    assert target.read_text() == "earlier work"
    assert "does not compress" in toy.cli(*arguments, tmp_path / "out.gz", expect=2).stderr
    assert "both the input and the output" in toy.cli(*arguments, source, expect=2).stderr


def test_tables(trained):
    plan = toy.cli("plan", trained.folder / "config.yaml", "cluster.workers=3").stdout
    for expected in ("fr-de", "1,500", "decoder/de embedding/de encoder/de", "balance 100%"):
        assert expected in plan
    facts = json.loads(toy.cli("info", trained.folder, "--json").stdout)
    assert f"{facts['parameters']:,} parameters" in toy.cli("info", trained.folder / "model").stdout
    assert "tok:13a" in toy.cli("evaluate", trained.folder, "--directions", "de-fr").stdout


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_closed_pipe_is_not_taken_for_a_difference(trained, options):
    reading, writing = os.pipe()
    os.close(reading)
    command = toy.command("diff", trained.folder, trained.folder, *options)
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_progress_is_live_on_a_terminal_and_plain_elsewhere(corpus, tmp_path):
    path = toy.save(toy.brief(corpus, tmp_path / "plain"), tmp_path / "config.yaml")
    done = toy.cli("train", path, "--json")
    assert json.loads(done.stdout)["folder"] == str(tmp_path / "plain")
    plain = done.stderr
    assert "Step 6 of 6" in plain
    assert "\x1b" not in plain
    ours, theirs = pty.openpty()
    command = toy.command("train", path, f"output={tmp_path / 'live'}")
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert all(part in shown for part in (b"\x1b[", b"6/6", b"left"))


@contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_keeps_only_what_has_the_right_checksum(tmp_path):
    files = {name: hashlib.sha256(name.encode()).hexdigest() for name in ("a", "b")}
    target = tmp_path / "target"
    (tmp_path / "a").write_text("a")
    with serving(tmp_path) as url:
        dataset = Dataset(url, "Research only.", files)
        with pytest.raises(RaymtError, match="404"):
            download(dataset, target)
        (tmp_path / "b").write_text("tampered")
        with pytest.raises(RaymtError, match="checksum"):
            download(dataset, target)
        assert toy.files_of(target) == {"a": b"a"}
        (tmp_path / "b").write_text("b")
        (tmp_path / "a").unlink()  # it is not fetched again
        download(dataset, target)
    assert toy.files_of(target) == {"a": b"a", "b": b"b", "TERMS.txt": b"Research only.\n"}


def test_download_multi30k(multi30k, tmp_path):
    with serving(multi30k) as url:
        done = toy.cli("data", "download", "multi30k", "--mirror", url, cwd=tmp_path)
    assert "non-commercial" in done.stderr
    assert toy.files_of(multi30k).items() <= toy.files_of(tmp_path / "data/multi30k").items()


@pytest.mark.parametrize(("given", "spins"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_a_searchs_threads_spin_briefly_unless_told_otherwise(trained, given, spins):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env |= given | {"OMP_DISPLAY_ENV": "verbose"}
    done = toy.cli("translate", trained.folder, "--from", "de", "--to", "en", stdin="eins", env=env)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
