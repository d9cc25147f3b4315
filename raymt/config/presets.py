"""The presets (`tiny`, `small`, `base`, `big`) and the recipes: what each changes in the defaults.

A preset gives the model's size and the settings of the `papers` recipe. The `fast` recipe is laid
over those. planning/scaling.py then fits two of its defaults to the data.
"""

from raymt.config.schema import DataSettings, ModelSettings
from raymt.config.trees import Tree, flatten, overlay
from raymt.errors import RaymtError

# Escolano et al., section 4.1.
_TRANSFORMER_BASE: Tree = {
    "data": {"vocab_size": 16_000},
    "model": {
        "encoder_layers": 6,
        "decoder_layers": 6,
        "width": 512,
        "heads": 8,
        "feed_forward": 2048,
        "dropout": 0.3,
    },
    "train": {
        "steps": 100_000,
        "batch_tokens": 4000,
        "accumulate": 8,
        "learning_rate": 1e-3,
        "warmup": 4000,
        "decay": "inverse_sqrt",
        "weight_decay": 0.0,
        "checkpoint_every": 1000,
        "validate_every": 1000,
    },
}

_PRESETS: dict[tuple[str, str], Tree] = {
    ("transformer", "tiny"): {},
    ("transformer", "small"): {
        "data": {"vocab_size": 8000},
        "model": {"encoder_layers": 6, "decoder_layers": 6, "width": 256, "feed_forward": 1024},
        "train": {"steps": 20_000, "batch_tokens": 4000, "learning_rate": 1.5e-3, "warmup": 1000},
    },
    ("transformer", "base"): _TRANSFORMER_BASE,
    # Twice the width of `base`, at half its learning rate.
    ("transformer", "big"): overlay(
        _TRANSFORMER_BASE,
        {
            "model": {"width": 1024, "heads": 16, "feed_forward": 4096},
            "train": {"learning_rate": 5e-4},
        },
    ),
    ("lstm", "tiny"): {
        "model": {"encoder_layers": 2, "decoder_layers": 2},
        "train": {"learning_rate": 5e-3, "warmup": 50},
    },
    ("lstm", "small"): {
        "data": {"vocab_size": 8000},
        "model": {"encoder_layers": 2, "decoder_layers": 2, "width": 256, "dropout": 0.2},
        "train": {"steps": 20_000, "batch_tokens": 4000, "learning_rate": 2e-3, "warmup": 200},
    },
    # Platanios et al.
    ("lstm", "base"): {
        "data": {"vocab_size": 20_000, "vocab_type": "word"},
        "model": {"encoder_layers": 2, "decoder_layers": 2, "width": 512, "dropout": 0.2},
        "train": {
            "steps": 100_000,
            "batch_tokens": 4000,
            "learning_rate": 1e-3,
            "warmup": 0,
            "decay": "none",
            "weight_decay": 0.0,
            "amsgrad": True,
            "checkpoint_every": 1000,
            "validate_every": 1000,
        },
        "decode": {"beam": 10, "length_penalty": 0.6},
    },
}

# For training on an imported model, whose sizes are its own.
_IMPORTED: Tree = {
    "model": {},
    "train": {"steps": 2000, "batch_tokens": 2000, "learning_rate": 5e-4, "lexicon_start": True},
}

_FAST: Tree = {
    "train": {
        "lexicon_start": True,
        "optimiser": "muon",
        "weight_decay": 0.05,
        "augment": 0.2,
        "max_padding": 0.15,  # less would leave a small corpus's batches half empty
        "denoise_share": 0.2,  # the islands start joined, and only have to be kept so
    }
}
_FAST_TRANSFORMER: dict[str, Tree] = {
    "tiny": {"train": {"learning_rate": 8e-3, "warmup": 100}},
    "small": {"train": {"learning_rate": 4e-3, "warmup": 300}},
    "base": {"train": {"learning_rate": 2e-3, "warmup": 1000}},
    "big": {"train": {"learning_rate": 1e-3, "warmup": 1000}},
}
SCALED_KEYS = ("train.steps", "model.dropout")  # the `fast` recipe fits these to the data
PRESET_KEYS = sorted({key for preset in (*_PRESETS.values(), _FAST) for key in flatten(preset)})

# The model settings that choose among the defaults.
CHOOSING_KEYS = (
    "architecture",
    "backbone",
    "preset",
    "recipe",
    "joint_vocabulary",
    "width",
    "heads",
    "head_width",
    "norm_placement",
)


def preset_defaults(chosen: Tree) -> Tree:
    """Return the defaults that follow from those of the CHOOSING_KEYS that the user gave."""
    backbone = chosen.get("backbone", ModelSettings.backbone)
    preset = chosen.get("preset", ModelSettings.preset)
    defaults = _papers(chosen.get("architecture"), backbone, preset, chosen.get("joint_vocabulary"))
    usual = "fast" if backbone == "transformer" and preset in ("tiny", "small") else "papers"
    if chosen.get("recipe", usual) == "papers":
        return defaults
    defaults = overlay(overlay(defaults, _FAST), {"model": {"recipe": "fast"}})
    if backbone != "transformer" or chosen.get("architecture") == "imported":
        return defaults
    model = (
        {"width": ModelSettings.width, "heads": ModelSettings.heads} | defaults["model"] | chosen
    )
    head_size = model.get("head_width") or model["width"] / max(1, model["heads"])
    # A post-norm model with rotary positions could not be exported.
    rotary = head_size % 2 == 0 and model.get("norm_placement") != "post"
    defaults = overlay(defaults, {"model": {"rotary": rotary, "identity_init": True}})
    return overlay(defaults, _FAST_TRANSFORMER[preset])


def _papers(architecture: str | None, backbone: str, preset: str, joint: bool | None) -> Tree:
    """Return a preset's own settings. `joint` is the user's `model.joint_vocabulary`, if given."""
    if (backbone, preset) not in _PRESETS:
        raise RaymtError(
            f"model.preset={preset} is not defined for model.backbone={backbone}. Use "
            "model.preset=base with a larger model.width, or model.backbone=transformer."
        )
    defaults = _PRESETS[backbone, preset]
    if architecture == "imported":
        return _IMPORTED
    if architecture != "shared":
        return defaults
    if joint is not False:
        size = 2 * defaults.get("data", {}).get("vocab_size", DataSettings.vocab_size)
        one_vocabulary = {"model": {"joint_vocabulary": True}, "data": {"vocab_size": size}}
        defaults = overlay(defaults, one_vocabulary)
    if backbone == "transformer" and preset in ("base", "big"):
        defaults = overlay(defaults, {"model": {"dropout": 0.1}})
    return defaults
