"""The same model, data and batch size, in each toolkit's own settings.

All train a pre-norm Transformer with ReLU, sinusoidal positions and the output layer tied to the
target embedding, with Adam, label smoothing 0.1 and no clipping, on the pieces of raymt's
vocabularies. Dropout is on the embeddings and on each block's output, and nowhere else. Where a
toolkit has no setting for that, stepper.py arranges it.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raymt.config.schema import ModelSettings
from raymt.data.source import Source
from raymt.data.text import read_lines
from raymt.data.vocabulary import FIRST_TAG, Vocabulary

STEPS = 10_000  # never reached


def write_pieces(path: Path, lines: Sequence[str], vocabulary: Vocabulary) -> None:
    """Write the lines as space-separated subword pieces, which is what the peers read."""
    rows = (" ".join(vocabulary.pieces[i] for i in ids) for ids in vocabulary.encode(lines))
    path.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")


def write_data(folder: Path, files: dict[str, Path], vocabularies: dict[str, Vocabulary]) -> None:
    """Write the tokenised corpus, and the vocabularies in each form that a peer needs."""
    for code, vocabulary in vocabularies.items():
        lines = list(read_lines(Source(files[code])))
        write_pieces(folder / f"train.{code}", lines, vocabulary)
        write_pieces(folder / f"valid.{code}", lines[:20], vocabulary)
        pieces = vocabulary.pieces[FIRST_TAG:]
        (folder / f"vocab.{code}").write_text("".join(f"{p}\n" for p in pieces), encoding="utf-8")
        numbered = {p: i for i, p in enumerate(["<pad>", "<unk>", "<s>", "</s>", *pieces])}
        (folder / f"vocab.{code}.json").write_text(json.dumps(numbered))


def eole_settings(model: ModelSettings, tokens: int) -> dict[str, Any]:
    training = {
        "model_path": "eole",
        "train_steps": STEPS,
        "save_checkpoint_steps": STEPS,
        "bucket_size": 29_000,
        "num_workers": 0,
        "batch_type": "tokens",
        "batch_size": round(1.2 * tokens),
        "normalization": "tokens",
        "dropout": [model.dropout],
        "attention_dropout": [0.0],
        "compute_dtype": "fp32",
        "self_attn_backend": "pytorch",
        "optim": "adam",
        "learning_rate": 5e-4,
        "decay_method": "none",
        "max_grad_norm": 0,
        "label_smoothing": 0.1,
        "param_init_method": "xavier_uniform",
    }
    layers = {
        "architecture": "transformer",
        "hidden_size": model.width,
        "layers": model.encoder_layers,
        "heads": model.heads,
        "transformer_ff": model.feed_forward,
        "share_decoder_embeddings": True,
        "embeddings": {"word_vec_size": model.width, "position_encoding_type": "SinusoidalConcat"},
    }
    data = {"corpus_1": {"path_src": "train.en", "path_tgt": "train.de"}}
    vocabularies = {"src_vocab": "vocab.en", "tgt_vocab": "vocab.de"}
    return {"seed": 1, "data": data, **vocabularies, "training": training, "model": layers}


def eole(folder: Path, model: ModelSettings, tokens: int) -> list[str]:
    """Write eole's config into `folder`, and return the arguments of its training command."""
    (folder / "eole.yaml").write_text(json.dumps(eole_settings(model, tokens)))
    return ["train", "--config", "eole.yaml"]


def sockeye(folder: Path, model: ModelSettings, tokens: int) -> list[str]:
    """Return the arguments of Sockeye's training command, which needs no config file."""
    return (
        "--use-cpu -s train.en -t train.de -vs valid.en -vt valid.de -o sockeye "
        "--source-vocab vocab.en.json --target-vocab vocab.de.json --weight-tying-type trg_softmax "
        f"--num-layers {model.encoder_layers} --transformer-model-size {model.width} "
        f"--transformer-attention-heads {model.heads} "
        f"--transformer-feed-forward-num-hidden {model.feed_forward} "
        f"--transformer-dropout-prepost {model.dropout} --transformer-dropout-attention 0 "
        "--transformer-dropout-act 0 --label-smoothing 0.1 --optimizer adam "
        f"--initial-learning-rate 0.0005 --batch-type word --batch-size {tokens} "
        f"--max-updates {STEPS} --checkpoint-interval {STEPS} --decode-and-evaluate 0"
    ).split()


def mammoth(folder: Path, model: ModelSettings, tokens: int) -> list[str]:
    """Write MAMMOTH's config into `folder`, and return the arguments of its training command."""
    task = {"src_tgt": "en-de", "path_src": "train.en", "path_tgt": "train.de"}
    task |= {"enc_sharing_group": ["en"], "dec_sharing_group": ["de"]}
    layers = {
        "heads": model.heads,
        "attn_dim_head": model.width // model.heads,
        "attn_flash": True,
        "ff_mult": model.feed_forward // model.width,
        "ff_glu": False,
        "tie_embedding": True,
        "rotary_pos_emb": False,
        "use_abs_pos_emb": True,
        "scaled_sinu_pos_emb": True,
    }
    settings = {
        "src_vocab": {"en": "vocab.en"},
        "tgt_vocab": {"de": "vocab.de"},
        "tasks": {"en-de": task | {"transforms": ["filtertoolong"]}},
        "save_model": "mammoth/model",
        "batch_type": "tokens",
        "batch_size": round(2.65 * tokens),  # it counts both sides, with padding
        "normalization": "tokens",
        "model_dim": model.width,
        "enc_layers": [model.encoder_layers],
        "dec_layers": [model.decoder_layers],
        "label_smoothing": 0.1,
        "optim": "adam",
        "learning_rate": 5e-4,
        "decay_method": "none",
        "max_grad_norm": 0,
        "train_steps": STEPS,
        "save_checkpoint_steps": STEPS,
        "seed": 1,
        "x_transformers_opts": layers,
    }
    (folder / "mammoth.yaml").write_text(json.dumps(settings))
    return ["-config", "mammoth.yaml", "--node_rank", "0"]


ARGUMENTS = {"eole": eole, "sockeye": sockeye, "mammoth": mammoth}
