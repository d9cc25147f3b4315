"""Give eole a raymt model's weights, so that the two do the same work when they translate."""

import json
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks import peers
from raymt.model.backbones.base import HalfWeights
from raymt.model.backbones.positions import sinusoids
from raymt.storage.model_folder import StoredModel

_LAYERS = {
    "self_norm": ["input_layernorm"],
    "self_in": [f"self_attn.linear_{part}" for part in ("query", "keys", "values")],
    "self_out": ["self_attn.final_linear"],
    "cross_norm": ["precontext_layernorm"],
    "cross_query": ["context_attn.linear_query"],
    "cross_memory": ["context_attn.linear_keys", "context_attn.linear_values"],
    "cross_out": ["context_attn.final_linear"],
    "feed_norm": ["post_attention_layernorm"],
    "feed_in": ["mlp.gate_up_proj"],
    "feed_out": ["mlp.down_proj"],
}


def write_eole_model(model: StoredModel, data: Path, folder: Path, python: Path) -> None:
    """Write an eole en-de checkpoint with a raymt model's weights.

    One update by eole itself first makes a checkpoint of the right shape.
    """
    if model.manifest.model.rotary:
        raise SystemExit("This needs a model of the papers recipe, such as runs/joint-papers.")
    vocabularies = {code: model.vocabulary(code) for code in ("en", "de")}
    peers.write_data(folder, {code: data / f"val.{code}.gz" for code in vocabularies}, vocabularies)
    settings = peers.eole_settings(model.manifest.model, 100)
    settings["training"]["train_steps"] = 1
    settings["model"] |= {f"add_{name}bias": True for name in ("qkv", "ffn", "final_linear_")}
    (folder / "eole.yaml").write_text(json.dumps(settings))
    train = [python.with_name("eole"), "train", "--config", "eole.yaml"]
    subprocess.run(train, cwd=folder, check=True, capture_output=True)

    path = (folder / "eole" / "model.00.safetensors").resolve()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["generator.bias"].zero_()
    for half, embedding in zip(
        model.architecture.halves(("en", "de")), ("src_emb", "tgt_emb"), strict=True
    ):
        weights = model.architecture.weights(half, model.tensors)
        positions = tensors[f"{embedding}.pe.pe"]
        positions[:, 0] = sinusoids(len(positions), positions.shape[2], torch.device("cpu"))
        # eole's first two ids are the unknown piece and then the padding.
        order = [1, 0, *range(2, len(weights.embedding))]
        tensors[f"{embedding}.embeddings.weight"][: len(order)] = weights.embedding[order]
        for name, tensor in _renamed(half.side, weights).items():
            tensors[name].copy_(tensor)
    save_file(tensors, path)


def _renamed(side: str, weights: HalfWeights) -> dict[str, Tensor]:
    found = {}
    for name, tensor in weights.layers.items():
        *place, end = name.split(".")
        if place == ["norm"]:
            found[f"{side}.layer_norm.{end}"] = tensor
        else:
            theirs = [f"{side}.transformer_layers.{place[0]}.{n}.{end}" for n in _LAYERS[place[1]]]
            found |= dict(zip(theirs, tensor.chunk(len(theirs)), strict=True))
    return found
