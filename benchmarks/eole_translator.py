"""In eole's environment: translate the file `source` whenever a batch size arrives on stdin."""

import json
import sys
import time
from pathlib import Path

from eole.config.run import PredictConfig
from eole.inference_engine import InferenceEnginePY

if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    lines, engines = Path("source").read_text(encoding="utf-8").splitlines(), {}
    for request in sys.stdin:
        if (size := int(request)) not in engines:
            search = {"beam_size": 5, "length_penalty": "avg", "max_length_ratio": 3}
            batches = {"batch_type": "sents", "batch_size": size}
            settings = {"model_path": "eole", "src": "source", "self_attn_backend": "pytorch"}
            engines[size] = InferenceEnginePY(PredictConfig(**settings, **search, **batches))
        started = time.perf_counter()
        outputs = [best for best, *_ in engines[size].infer_list(lines)[2]]
        print(json.dumps([time.perf_counter() - started, outputs]), file=answers, flush=True)
