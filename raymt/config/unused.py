"""Warn of settings that the user gave and that have no effect on their run."""

import operator
from collections.abc import Iterator

from raymt.config.addresses import is_address
from raymt.config.schema import Config


def unused_settings(config: Config, usual: Config, builds_vocabularies: bool) -> list[str]:
    """Return a warning for each setting that has no effect and differs from `usual`."""
    warnings = [
        f"{key} has no effect, since {reason}."
        for keys, reason in _conditions(config, builds_vocabularies)
        for key in keys.split()
        if (value := operator.attrgetter(key))(config) != value(usual)
    ]
    if len(config.data.train) == 1 and not config.data.mono and config.data.train[0].weight != 1:
        warnings.append("The corpus's weight has no effect, since there is no other corpus.")
    data = config.data
    if data.clean != "all" and "overlap" in data.cleaning_rules and not (data.valid or data.test):
        warnings.append(
            "The rule overlap of data.clean has no effect, since there is no data.valid or "
            "data.test."
        )
    return warnings


def _conditions(config: Config, builds_vocabularies: bool) -> Iterator[tuple[str, str]]:
    """Yield the keys that have no effect in this config, each group with its reason."""
    data, model, train, cluster = config.data, config.model, config.train, config.cluster
    if not builds_vocabularies:
        yield "data.vocab_size data.vocab_type", "every language keeps the base model's vocabulary"
    if len(config.languages) == 2:
        yield "data.temperature", "with two languages both directions have the same amount of data"
    if model.backbone == "lstm":
        keys = "heads feed_forward head_width norm norm_placement norm_epsilon activation gated"
        keys += " positions scale_embeddings"
        yield " ".join(f"model.{key}" for key in keys.split()), "the backbone is an LSTM"
        if cluster.pack_tokens != 0:
            yield "cluster.pack_tokens", "an LSTM always takes the plain path"
    if model.positions != "relative":
        yield "model.position_buckets model.position_distance", "model.positions is not relative"
    if model.architecture != "cpg":
        yield "model.language_width", "only the cpg architecture has language embeddings"
    if "group" not in model.sharings:
        yield "model.groups", "no layer has `group` in model.encoder_sharing or decoder_sharing"
    if not model.sharings:
        yield (
            "model.adapter_width",
            "no layer is shared by model.encoder_sharing or decoder_sharing",
        )
    if not train.adapter:
        yield "train.adapter_width", "train.adapter is not set"
    if not (data.valid or data.hold_out):
        keys = "train.validate_every train.valid_lines train.patience train.average"
        yield keys, "there is no data.valid"
        if not data.test:
            yield "train.valid_directions", "there is no data.valid or data.test"
    if train.bridge == "none":
        yield "train.denoise_share", "train.bridge is none"
    if train.bridge != "pivot":
        yield "train.pivot_share", "train.bridge is not pivot"
    if config.decode.beam == 1:
        yield "decode.length_penalty", "a beam of 1 compares no outputs"
    if cluster.offload != "disk":
        yield "cluster.scratch", "cluster.offload is not disk"
    if cluster.offload == "host" and cluster.device == "cpu":
        yield "cluster.offload", "a CPU's modules are in host memory anyway"
    if not config.tracking.enabled:
        keys = "tracking.experiment tracking.log_model tracking.register"
        yield (
            keys if is_address(config.base) else f"tracking.uri {keys}",
            "tracking.enabled is false",
        )
    if (cluster.min_workers or 0) > cluster.workers:
        yield "cluster.min_workers", "it is above cluster.workers"
