"""The peak memory of importing a public model, beside the size of its weights.

The model has the shape of t5-large, random weights and t5-small's tokeniser, and needs 6 GB of
temporary disk. A new process imports it, and the peak counts all of that process, torch included.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from raymt import import_model
from raymt.model.device import peak_resident

SMALL = "google-t5/t5-small"
LARGE = {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "num_layers": 24, "num_decoder_layers": 24}


def write_source(folder: Path) -> None:
    import transformers  # not at the top, where the measured process would load it too

    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    config = transformers.T5Config.from_pretrained(SMALL, **LARGE)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)


def peak_of_import(source: Path, output: Path) -> int:
    import_model(source, output)
    return peak_resident()


def main() -> None:
    options = report.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        write_source(source)
        weights = sum(file.stat().st_size for file in source.glob("*.safetensors"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(peak_of_import, source, Path(scratch, "model")).result()
    result = {"weights_gb": round(weights / 1e9, 2), "peak_gb": round(peak / 1e9, 2)}
    report.publish("import_memory", result, [], options.output)


if __name__ == "__main__":
    main()
