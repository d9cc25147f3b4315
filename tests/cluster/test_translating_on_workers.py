"""`raymt translate --workers` on a private Ray, and on two nodes that do not share every disk."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
import toy
from clusters import ADDRESS, alive, ended, kill_tree, new_cluster, refusal, until

from raymt.cli.translate import translate

pytestmark = pytest.mark.slow


@pytest.fixture
def text(corpus):
    """Untidy lines that fill several chunks. They repeat, and so take few searches."""
    lines = [*toy.lines(corpus / "test.en")[:8], "", "one <b>two</b> {x}. Three four five."]
    rows = (f"{lines[n % 10]}{' ' * 200}" if n % 7 else str(n) for n in range(1500))
    return ("\ufeff" + "\r\n".join(rows)).encode()


def lines_kept(output):
    with suppress(FileNotFoundError):
        record = output.with_name(f"{output.name}.partial") / "progress.json"
        return json.loads(record.read_text())["progress"]["lines"]
    return 0


def test_it_resumes_after_sigkill_and_sigterm_to_one_processs_text(trained, text, tmp_path):
    (source := tmp_path / "in.gz").write_bytes(gzip.compress(text))
    (output := tmp_path / "out").write_text("older")
    arguments = "translate", trained.folder, "--from", "en", "--to", "de", "-o", output

    def stop(number, share):
        """Give part of the input through a pipe that stays open, so that the command cannot end."""
        before, pipes = lines_kept(output), {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = toy.command(*arguments, "--workers", 1)
        driver = subprocess.Popen(command, start_new_session=True, **pipes)
        try:
            driver.stdin.write(text[: int(share * len(text))])
            driver.stdin.flush()
            until(lambda: lines_kept(output) > before, process=driver)
            children = psutil.Process(driver.pid).children(recursive=True)
            (actor,) = (child for child in children if "PoolActor" in child.name())
            (os.kill if number == signal.SIGKILL else os.killpg)(driver.pid, number)
            driver.wait(180)
            until(lambda: not alive(actor.pid))
        finally:
            kill_tree(driver)
        for child in children:  # Ray's agents would outlive a killed driver by a minute
            with suppress(psutil.NoSuchProcess):
                child.kill()
        assert output.read_text() == "older"
        return driver.returncode, driver.communicate()[1].decode()

    assert stop(signal.SIGKILL, 0.3)[0] == -signal.SIGKILL
    code, messages = stop(signal.SIGTERM, 0.6)
    assert code == 130, messages
    assert re.search(r"Resuming after line.*Repeat the command to resume", messages, re.DOTALL)
    assert "Traceback" not in messages

    kept = lines_kept(output)
    assert f"after line {kept:,}\n" in toy.cli(*arguments, "-i", source, "--workers", 2).stderr
    translate(trained.folder, "en", "de", input_file=source, output_file=tmp_path / "alone")
    assert output.read_bytes() == (tmp_path / "alone").read_bytes()
    assert len(toy.lines(output)) == 1500
    assert {path.name for path in tmp_path.iterdir()} == {"in.gz", "out", "alone"}


def test_only_the_model_has_to_be_on_every_node(trained, text, tmp_path, said):
    with new_cluster() as cluster:
        cluster.start_head()
        cluster.start_second()
        own = cluster.local_disk
        (own / "in").write_bytes(text + b"\n" + b"one two " * 160)
        (own / "terms.csv").write_text("en,fr\nthree,TROIS\n")
        shutil.copytree(trained.folder / "model", own / "model")
        options = {"via": "de", "n_best": 2, "split": "none", "glossary": str(own / "terms.csv")}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        flags += ["--from=en", "--to=fr", "--workers=2", "--wait=180", "-i", own / "in"]

        def start(model):
            command = toy.command("translate", model, *flags, "-o", own / "out")
            return cluster.start("env", f"RAY_ADDRESS={ADDRESS}", *command)

        message = refusal(start(own / "model"))
        assert re.search(r"On the node .* cannot open .*model is not a folder", message)
        messages = ended(start(trained.folder))

        alone = tmp_path / "alone"
        translate(trained.folder, "en", "fr", input_file=own / "in", output_file=alone, **options)
        assert "TROIS" in alone.read_text()
        assert (own / "out").read_bytes() == alone.read_bytes()
        assert "translated in parts" in said.text
        assert all(message in messages for message in said.messages if "Translated" not in message)
