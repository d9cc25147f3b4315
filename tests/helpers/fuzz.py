"""Fuzz one reader for a number of CPU seconds: python tests/helpers/fuzz.py READER SECONDS FOLDER

It needs `pip install atheris`. A reader may refuse its input. Any other exception, a row that is
not clean, or ten CPU seconds on one input ends the run, and leaves that input in FOLDER.
"""

import logging
import os
import signal
import sys
import time
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["raymt"]):
    import samples

    from raymt import RaymtError
    from raymt.config.schema import Corpus
    from raymt.data import source
    from raymt.data.corpus import CorpusReader
    from raymt.data.text import clean

READERS = {
    "lines": ["lines", "tags"],
    "table": ["tsv", "csv"],
    "jsonl": ["jsonl"],
    "parquet": ["parquet"],
    "xml": ["tmx", "wmt", "xliff"],
    "gettext": ["po", "mo"],
    "srt": ["srt"],
    "xlsx": ["xlsx"],
    "sgml": ["sgml"],
    "zip": ["zip"],
}


def main(reader, seconds, folder):
    logging.disable(logging.WARNING)
    folder, formats = Path(folder) / reader, READERS[reader]
    (folder / "seeds").mkdir(parents=True, exist_ok=True)
    targets = []
    for number, name in enumerate(formats):
        pattern = samples.write(name, folder, samples.ROWS)
        targets.append((pattern, Path(pattern.replace("{lang}", "de"))))
        content = targets[-1][1].read_bytes()
        packed = [
            pack(content) for pack in samples.PACKERS.values() if name in ("lines", "parquet")
        ]
        for variant, seed in enumerate(
            [content, *packed, content.decode("latin-1").encode("utf-16")]
        ):
            (folder / "seeds" / f"{name}{variant}").write_bytes(bytes([number]) + seed)
    counts = {"read": 0, "refused": 0}

    def attempt(data):
        pattern, path = targets[sum(data[:1]) % len(targets)]
        path.write_bytes(data[1:])
        signal.setitimer(signal.ITIMER_PROF, 10)  # in CPU time, so a busy machine is no hang
        source._BLOCK = 61 if len(data) % 2 else 1 << 16  # so that small inputs cross blocks too
        try:
            for row in CorpusReader(Corpus(pattern), ["en", "de"]).rows():
                texts = [text for own in row.values() for text in own]
                assert all(text.encode() and text == clean(text) for text in texts), texts
            counts["read"] += 1
        except RaymtError:
            counts["refused"] += 1
        if time.process_time() > float(seconds):
            print(f"{reader}: no crash or hang in {seconds} CPU seconds; {counts}", flush=True)
            os._exit(0)

    options = [
        "-timeout=86400",
        "-max_len=8192",
        "-rss_limit_mb=3000",
        f"-artifact_prefix={folder}/",
    ]
    atheris.Setup([sys.argv[0], str(folder / "seeds"), *options, *sys.argv[4:]], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:4]) if sys.argv[3:] else sys.exit(__doc__)
