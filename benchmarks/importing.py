"""An imported T5 beside transformers: the same greedy output, logits and speed.

Both translate English into German on one thread, in batches of similar lengths, and take turns on
parts of the text. raymt neither splits lines nor protects spans here, since transformers does not.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import raymt
from benchmarks import report
from raymt.data.batching import group_by_length
from raymt.inference.engines import ModelEngine
from raymt.inference.search import length_cap

DIRECTION = ("en", "de")
PROMPT = "translate English to German: "
PART = 1000  # lines in a turn


class Transformers:
    def __init__(self, source: str, batch_tokens: int) -> None:
        self.tokeniser = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).eval()
        self._batch_tokens = batch_tokens

    def inputs(self, lines: Sequence[str], **options: Any) -> Any:
        return self.tokeniser([PROMPT + line for line in lines], **options)

    @torch.inference_mode()
    def translate(self, lines: list[str]) -> list[str]:
        done: dict[int, str] = {}
        lengths = list(map(len, self.inputs(lines)["input_ids"]))
        for group in group_by_length(lengths, self._batch_tokens):
            inputs = self.inputs([lines[i] for i in group], padding=True, return_tensors="pt")
            most = length_cap(lengths[group[-1]]) - 1
            outputs = self.model.generate(**inputs, num_beams=1, max_new_tokens=most)
            texts = self.tokeniser.batch_decode(
                outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            done.update(zip(group, texts, strict=True))
        return [done[i] for i in range(len(lines))]


@torch.inference_mode()
def largest_difference(peer: Transformers, folder: Path, pairs: Sequence[tuple[str, str]]) -> float:
    """Return the most that the two differ in the log-probability of a reference's piece."""
    engine, largest = ModelEngine(folder, "cpu"), 0.0
    for source, target in pairs:
        inputs = peer.inputs([source], text_target=[target], return_tensors="pt")
        log_probs = peer.model(**inputs).logits[0].log_softmax(1).gather(1, inputs["labels"].T)
        ids = engine.vocabularies(DIRECTION)[0].encode([source, target])
        (ours,) = engine.score(DIRECTION, [(ids[0], ids[1])])
        largest = max(largest, float((log_probs[:, 0] - torch.tensor(ours)).abs().max()))
    return largest


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--source", default="google-t5/t5-small")
    parser.add_argument("--data", default="data/newstest/newstest2013.{lang}.gz")
    parser.add_argument("--lines", type=int, help="by default all")
    parser.add_argument("--batch-tokens", type=int, default=2000, help="for transformers")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pairs = [(row["en"], row["de"]) for row in raymt.read_corpus(options.data, DIRECTION)]
    lines = [source for source, _ in pairs[: options.lines]]
    peer = Transformers(options.source, options.batch_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        folder = raymt.import_model(options.source, Path(scratch, "model"))
        translator = raymt.Translator(folder, device="cpu")
        plain: dict[str, Any] = {"beam": 1, "split": "none", "protect": "none"}
        systems: dict[str, Callable[[list[str]], list[str]]] = {
            "raymt": lambda part: translator.translate(part, *DIRECTION, **plain),
            "transformers": peer.translate,
        }
        outputs: dict[str, list[str]] = {name: [] for name in systems}
        speeds: dict[str, list[float]] = {name: [] for name in systems}
        for translate in systems.values():
            translate(lines[:1])
        for start in range(0, len(lines), PART):
            for name, translate in systems.items():
                started, part = time.perf_counter(), lines[start : start + PART]
                outputs[name] += (" ".join(text.split()) for text in translate(part))
                speeds[name].append(len(part) / (time.perf_counter() - started))
                report.say(f"{name}: {speeds[name][-1]:.1f} lines a second")
        difference = largest_difference(peer, folder, pairs[:20])
    different = [row for row in zip(lines, *outputs.values(), strict=True) if row[1] != row[2]]
    rows = {name: report.spread(values) for name, values in speeds.items()}
    result = {
        "transformers": transformers.__version__,
        "lines": len(lines),
        "same_lines": len(lines) - len(different),
        "largest_log_probability_difference": difference,
        "lines_a_second": rows,
        "examples_that_differ": different[:10],
    }
    report.publish(
        "importing", result, [report.spread_bars("Lines a second", rows)], options.output
    )


if __name__ == "__main__":
    main()
