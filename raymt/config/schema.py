"""Every setting, as dataclasses that check their values when they are built.

docs/reference/configuration.md explains each one. The defaults here are those of the `tiny`
Transformer under the `papers` recipe; presets.py holds what the other presets and the `fast` recipe
change. A stored run or model that lacks a setting gets the default here, so a new setting's default
must give the behaviour from before it existed.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from raymt.buckets.uris import is_uri, mirror
from raymt.config.addresses import parse_registration
from raymt.errors import RaymtError, suggest
from raymt.languages import check_codes, require_known

Format = Literal[
    "auto", "lines", "tags", "tsv", "csv", "jsonl", "parquet", "tmx", "sgml", "wmt",
    "po", "mo", "xliff", "srt", "xlsx",
]  # fmt: skip
Precision = Literal["auto", "fp32", "bf16"]
Sharing = Literal["language", "group", "all"]  # whom a layer belongs to
CORPUS_LISTS = ("train", "valid", "test", "mono")  # the keys under `data` that list corpora
# The rules of data.clean. A pair that breaks several is counted under the first. The data cache
# stores a rule as its place here, from 1.
CLEANING_RULES = ("overlap", "copies", "script", "language", "numbers", "duplicates")
LEAST_PADDING = 0.05  # the tightest limit on padding that batches are cut to


# Words that someone may give train.adapter without meaning them as a domain's name.
_NO_DOMAINS = "true false yes no on off auto all domain domains directions languages".split()


def _require(holds: bool, key: str, wanted: str, value: object) -> None:
    if not holds:
        raise RaymtError(f"{key} must be {wanted}, not {value}.")


def _at_least(least: float, section: str, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        _require(value is None or value >= least, f"{section}.{name}", f"at least {least}", value)


def _at_most(most: float, section: str, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        _require(value is None or value <= most, f"{section}.{name}", f"at most {most}", value)


def _share(key: str, value: float) -> None:
    _require(0 <= value < 1, key, "at least 0 and below 1", value)


def _check_name(name: str, what: str) -> None:
    """Refuse a group's or a domain's name that is not safe as a file name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
        raise RaymtError(
            f"'{name[:60]}' cannot name {what}. Use up to 40 letters from a to z, digits, - and _."
        )


@dataclass(frozen=True)
class Corpus:
    """One corpus: where its files are, and how to read and sample them."""

    path: str
    languages: tuple[str, ...] = ()
    weight: float = 1.0
    fraction: float = 1.0
    encoding: str | dict[str, str] = "utf-8"  # of all its files, or by language
    format: Format = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    codes: dict[str, str] = field(default_factory=dict)
    references: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require(self.weight > 0, f"The weight of {self.path}", "above 0", self.weight)
        wanted = "from 1e-30 to 1e30"
        _require(1e-30 <= self.weight <= 1e30, f"The weight of {self.path}", wanted, self.weight)
        _require(
            0 < self.fraction <= 1,
            f"The fraction of {self.path}",
            "above 0 and at most 1",
            self.fraction,
        )
        check_codes(self.languages)

    @property
    def named_languages(self) -> tuple[str, ...]:
        """The language codes that any of its settings name."""
        encodings = self.encoding if isinstance(self.encoding, dict) else ()
        return (*self.languages, *self.columns, *self.codes, *encodings)

    def encoding_of(self, language: str | None) -> str:
        if isinstance(self.encoding, str):
            return self.encoding
        return self.encoding.get(language or "", "utf-8")

    def require_whole(self) -> None:
        """Refuse a weight or a fraction, which a corpus that is scored on cannot have."""
        if self.weight != 1 or self.fraction != 1:
            raise RaymtError(
                f"Only training corpora take a weight or a fraction. Remove it from {self.path}."
            )


@dataclass(frozen=True)
class DataSettings:
    train: tuple[Corpus, ...]
    valid: tuple[Corpus, ...] = ()
    test: tuple[Corpus, ...] = ()
    mono: tuple[Corpus, ...] = ()
    root: str | None = None
    cache: str | None = None
    vocab_size: int = 4000
    vocab_type: Literal["bpe", "unigram", "word"] = "bpe"
    new_pieces: dict[str, int] = field(default_factory=dict)  # by language
    max_length: int = 250
    max_ratio: float = 9.0
    temperature: float = 2.0
    hold_out: int = 0
    clean: Literal["none", "all"] | tuple[str, ...] = "none"

    def __post_init__(self) -> None:
        _require(bool(self.train), "data.train", "a list of one or more corpora", "empty")
        _at_least(1, "data", self, "vocab_size", "max_length", "max_ratio")
        _require(self.max_length <= 4096, "data.max_length", "at most 4096", self.max_length)
        _at_least(0.1, "data", self, "temperature")
        _require(0 <= self.hold_out <= 100_000, "data.hold_out", "from 0 to 100000", self.hold_out)
        for code, count in self.new_pieces.items():
            _require(1 <= count <= 100_000, f"data.new_pieces.{code}", "from 1 to 100000", count)
        for corpus in (*self.train, *self.mono):
            if corpus.references:
                raise RaymtError(
                    f"Only validation and test corpora take references. Remove them from "
                    f"{corpus.path}."
                )
        for corpus in (*self.valid, *self.test):
            corpus.require_whole()
        for rule in () if isinstance(self.clean, str) else self.clean:
            if rule not in CLEANING_RULES:
                raise RaymtError(
                    f"data.clean must be all, none or a list of rules, and '{rule[:60]}' is no "
                    f"rule. {suggest(rule, CLEANING_RULES)}"
                )

    @property
    def cleaning_rules(self) -> tuple[str, ...]:
        """The rules that `clean` asks for, in their fixed order."""
        named = {"none": (), "all": CLEANING_RULES}
        wanted = named[self.clean] if isinstance(self.clean, str) else self.clean
        return tuple(rule for rule in CLEANING_RULES if rule in wanted)


_OF_ONE_ARCHITECTURE = {
    "joint_vocabulary": "shared",
    **dict.fromkeys(("rank", "coupled"), "cpg"),
    **dict.fromkeys(("encoder_sharing", "decoder_sharing", "groups", "adapter_width"), "modular"),
}


@dataclass(frozen=True)
class ModelSettings:
    architecture: Literal["modular", "shared", "pairwise", "cpg", "imported"] = "modular"
    backbone: Literal["transformer", "lstm"] = "transformer"
    preset: Literal["tiny", "small", "base", "big"] = "tiny"
    recipe: Literal["fast", "papers"] = "papers"
    encoder_layers: int = 3
    decoder_layers: int = 3
    width: int = 128
    heads: int = 4
    feed_forward: int = 512
    head_width: int | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_placement: Literal["pre", "post"] = "pre"
    norm_epsilon: float = 1e-5
    activation: Literal["relu", "gelu", "gelu_tanh", "swish"] = "relu"
    gated: bool = False
    positions: Literal["sinusoidal", "fairseq", "relative"] = "sinusoidal"
    position_buckets: int = 32
    position_distance: int = 128
    scale_embeddings: bool = True
    tied_output: bool = True
    output_bias: bool = False
    rotary: bool = False
    identity_init: bool = False
    dropout: float = 0.1
    joint_vocabulary: bool = False
    language_width: int = 8
    rank: int | None = None
    coupled: bool = False
    encoder_sharing: tuple[Sharing, ...] = ()  # for each layer, or one entry for all of them
    decoder_sharing: tuple[Sharing, ...] = ()
    groups: Literal["auto"] | dict[str, tuple[str, ...]] = field(default_factory=dict)
    adapter_width: int = 0

    def __post_init__(self) -> None:
        _at_least(1, "model", self, "encoder_layers", "decoder_layers", "width", "heads")
        _at_least(1, "model", self, "feed_forward", "language_width", "rank")
        _at_most(1000, "model", self, "encoder_layers", "decoder_layers")
        _at_most(10_000_000, "model", self, "width", "feed_forward", "language_width")
        _share("model.dropout", self.dropout)
        _require(self.width % 2 == 0, "model.width", "even", self.width)
        _at_least(1, "model", self, "head_width")
        _at_least(4, "model", self, "position_buckets")
        _at_least(self.position_buckets, "model", self, "position_distance")
        _at_most(100_000, "model", self, "head_width", "position_distance")
        _require(
            0 < self.norm_epsilon < 1, "model.norm_epsilon", "between 0 and 1", self.norm_epsilon
        )
        _require(self.width > 2 or self.positions != "fairseq", "model.width", "over 2", self.width)
        if self.backbone == "transformer" and self.head_width is None:
            wanted = f"a multiple of model.heads ({self.heads})"
            _require(self.width % self.heads == 0, "model.width", wanted, self.width)
        if self.rotary and (self.backbone != "transformer" or self.head_size % 2):
            raise RaymtError(
                "model.rotary needs a Transformer whose heads have an even width. Change "
                "model.width, model.heads or model.head_width, or set model.rotary=false."
            )
        if self.rank is not None:
            wanted = f"at most model.language_width ({self.language_width})"
            _require(self.rank <= self.language_width, "model.rank", wanted, self.rank)
        for name, owner in _OF_ONE_ARCHITECTURE.items():
            if getattr(self, name) and self.architecture != owner:
                raise RaymtError(
                    f"model.{name} belongs to the {owner} architecture, and this model is "
                    f"{self.architecture}. Remove the setting, or change model.architecture."
                )
        self._check_sharing()

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.head_width or self.width // self.heads

    def depth(self, side: str) -> int:
        """Return the number of layers in the `encoder` or the `decoder`."""
        return self.encoder_layers if side == "encoder" else self.decoder_layers

    @property
    def sharings(self) -> set[Sharing]:
        """The ways in which some layer is shared: `group`, `all`, both or neither."""
        return {*self.encoder_sharing, *self.decoder_sharing} - {"language"}

    @property
    def named_groups(self) -> dict[str, tuple[str, ...]]:
        """Each group's languages. There are none until `auto` has been resolved."""
        return {} if isinstance(self.groups, str) else self.groups

    @property
    def group_of(self) -> dict[str, str]:
        """The group of each language that has one. Any other is a group, named by its code."""
        return {code: name for name, codes in self.named_groups.items() for code in codes}

    def _check_sharing(self) -> None:
        _require(
            0 <= self.adapter_width <= 100_000,
            "model.adapter_width",
            "from 0 to 100000",
            self.adapter_width,
        )
        if self.sharings and self.backbone != "transformer":
            raise RaymtError(
                "Only a Transformer's layers can be shared one by one. Remove model.backbone, or "
                "model.encoder_sharing and model.decoder_sharing."
            )
        for side, given in (("encoder", self.encoder_sharing), ("decoder", self.decoder_sharing)):
            if len(given) not in (0, 1, depth := self.depth(side)):
                raise RaymtError(
                    f"model.{side}_sharing has {len(given)} entries, and model.{side}_layers is "
                    f"{depth}. Give one entry for each layer, or a single one for all of them."
                )
        for name in self.named_groups:
            _check_name(name, "a group in model.groups")
        names = Counter(name.lower() for name in self.named_groups)
        if twice := [name for name, count in names.items() if count > 1]:
            raise RaymtError(f"Two groups in model.groups are called {twice[0]}. Rename one.")
        for name in self.named_groups:
            if (own := self.group_of.get(name, name)) != name:
                raise RaymtError(
                    f"A group is called {name}, but that language is in the group {own}. To join "
                    f"it, list the languages under {own}."
                )
        members = Counter(code for codes in self.named_groups.values() for code in codes)
        if twice := [code for code, count in members.items() if count > 1]:
            raise RaymtError(
                f"'{twice[0][:60]}' comes twice in model.groups. List a language in one group."
            )


# The model settings that `add-language` and `finetune` take from their base, and cannot change.
FIXED_BY_A_BASE = {one.name for one in fields(ModelSettings)} - {"dropout", "recipe", "groups"}


@dataclass(frozen=True)
class TrainSettings:
    steps: int = 3000
    batch_tokens: int = 1000
    max_padding: float = LEAST_PADDING
    accumulate: int = 1
    directions: Literal["all"] | tuple[str, ...] = "all"
    schedule: Literal["rounds", "sequential", "all"] = "rounds"
    seed: int = 1
    lexicon_start: bool = False
    augment: float = 0.0
    optimiser: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 3e-3
    warmup: int = 200
    decay: Literal["linear", "inverse_sqrt", "none"] = "linear"
    weight_decay: float = 0.01
    amsgrad: bool = False
    clip: float = 1.0
    label_smoothing: float = 0.1
    precision: Precision = "auto"
    checkpoint_every: int = 500
    validate_every: int = 500
    valid_lines: int = 500
    valid_directions: int = 32
    patience: int = 10
    average: int = 3
    bridge: Literal["auto", "none", "denoise", "pivot"] = "auto"
    denoise_share: float = 1.0
    pivot_share: float = 0.4
    alignment: float = 0.0
    autoencode: bool = False
    back_translate_every: int = 0
    init_from: str = "auto"
    modules: tuple[str, ...] = ()
    adapter: str | None = None  # `direction`, `language`, or the name of a domain
    adapter_width: int = 64

    def __post_init__(self) -> None:
        _at_least(1, "train", self, "steps", "accumulate", "checkpoint_every", "validate_every")
        _at_least(1, "train", self, "valid_lines", "valid_directions", "average")
        _at_least(8, "train", self, "batch_tokens")
        _at_least(0, "train", self, "seed", "warmup", "weight_decay", "clip", "patience")
        _at_least(0, "train", self, "alignment", "back_translate_every")
        _at_most(100_000, "train", self, "accumulate")
        _at_most(1e30, "train", self, "learning_rate", "weight_decay", "alignment")
        _require(self.learning_rate > 0, "train.learning_rate", "above 0", self.learning_rate)
        _at_least(LEAST_PADDING, "train", self, "max_padding")
        _at_most(1, "train", self, "max_padding")
        _share("train.augment", self.augment)
        _share("train.label_smoothing", self.label_smoothing)
        _at_least(0.01, "train", self, "denoise_share")
        _at_most(100, "train", self, "denoise_share")
        _require(0 < self.pivot_share < 1, "train.pivot_share", "between 0 and 1", self.pivot_share)
        _require(bool(self.directions), "train.directions", "all or a list of directions", "empty")
        _at_least(1, "train", self, "adapter_width")
        _at_most(100_000, "train", self, "adapter_width")
        if self.adapter == "none":
            object.__setattr__(self, "adapter", None)
        if self.adapter is not None:
            _check_name(self.adapter, "a domain in train.adapter")
            is_usable = self.adapter == self.adapter.lower() and self.adapter not in _NO_DOMAINS
            wanted = "none, direction, language, or a domain's own name in lower case"
            _require(is_usable, "train.adapter", wanted, self.adapter)

    @property
    def domain(self) -> str | None:
        """The domain whose adapters the run trains, if it does."""
        return None if self.adapter in ("direction", "language") else self.adapter

    @property
    def tunes_adapters(self) -> bool:
        """Whether the run trains the adapters of directions or of a domain, and nothing else."""
        return self.adapter not in (None, "language")


@dataclass(frozen=True)
class DecodeSettings:
    beam: int = 5
    length_penalty: float = 1.0
    no_repeat: int = 0

    def __post_init__(self) -> None:
        _require(1 <= self.beam <= 100, "The beam", "from 1 to 100", self.beam)
        _require(0 <= self.no_repeat <= 100, "no_repeat", "from 0 to 100", self.no_repeat)
        _require(
            0 <= self.length_penalty <= 10,
            "The length penalty",
            "from 0 to 10",
            self.length_penalty,
        )


@dataclass(frozen=True)
class ClusterSettings:
    workers: int = 1
    min_workers: int | None = None
    threads: int | None = None
    replicas: Literal["auto", "never"] = "auto"
    offload: Literal["none", "host", "disk"] = "none"
    scratch: str | None = None
    pack_tokens: Literal["auto"] | int = "auto"
    kernels: Literal["auto", "deepspeed", "torch"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    address: str | None = None
    wait: float = 30.0
    timeout: float = 600.0
    restarts: int = 3

    def __post_init__(self) -> None:
        _at_least(1, "cluster", self, "workers", "min_workers", "threads")
        _at_least(0, "cluster", self, "wait", "restarts")
        if self.pack_tokens != "auto":
            wanted = "auto, or from 0 to 1000000"
            _require(
                0 <= self.pack_tokens <= 10**6, "cluster.pack_tokens", wanted, self.pack_tokens
            )
        _at_least(5, "cluster", self, "timeout")
        _require(self.timeout <= 10**6, "cluster.timeout", "at most 1000000", self.timeout)
        _at_most(4096, "cluster", self, "workers", "threads")

    @property
    def fewest_workers(self) -> int:
        return min(self.min_workers or self.workers, self.workers)

    @property
    def scoring_device(self) -> str:
        """The device for scoring in the driver, which may lack the GPUs that the workers have."""
        return "cpu" if self.device == "cpu" else "auto"

    def uses_gpus(self, present: bool) -> bool:
        """Return whether the workers train on GPUs, given whether there are any."""
        return self.device == "cuda" or (self.device == "auto" and present)


@dataclass(frozen=True)
class TrackingSettings:
    uri: str | None = None
    experiment: str = "raymt"
    enabled: bool = True
    log_model: bool = False
    register: str | None = None

    def __post_init__(self) -> None:
        if self.register is not None:
            parse_registration(self.register)


@dataclass(frozen=True)
class Config:
    """All the settings of one run."""

    languages: tuple[str, ...]
    output: str
    data: DataSettings
    base: str | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)

    def __post_init__(self) -> None:
        check_codes(self.languages)
        _require(len(self.languages) >= 2, "languages", "two or more codes", list(self.languages))
        if self.train.amsgrad and self.cluster.kernels == "deepspeed":
            raise RaymtError(
                "DeepSpeed has no AMSGrad. Set cluster.kernels=torch, or train.amsgrad=false."
            )
        if is_uri(self.output) and self.output.count("/") < 3:
            raise RaymtError(f"The output is a whole bucket. Give a folder: {self.output}/runs/a.")
        if is_uri(self.cluster.scratch):
            raise RaymtError("cluster.scratch cannot lie in a bucket. Give a local folder.")
        data = self.data
        # Validation and test text may also be in a base model's languages, which are unknown here.
        scored = () if self.base else (*data.valid, *data.test)
        for corpus in (*data.train, *data.mono, *scored):
            for code in corpus.named_languages:
                try:
                    require_known(code, self.languages)
                except RaymtError as error:
                    raise RaymtError(f"In the corpus {corpus.path}: {error}") from None

    @property
    def cache(self) -> Path:
        return cache_folder(mirror(self.output), self.data.cache)


def cache_folder(output: Path, cache: str | None) -> Path:
    """Return the data cache of a run with this `output` and `data.cache`."""
    return mirror(cache or output.parent / ".raymt-cache")
