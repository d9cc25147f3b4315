"""Tiny models of transformers' own classes, with random weights and tokenisers of the toy text.

Their files are laid out as those of the published models are.
"""

import json

import sentencepiece
import torch
import toy
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

NLLB_TAGS = ["deu_Latn", "eng_Latn", "fra_Latn", "zho_Hans", "zho_Hant", "arb_Arab"]
_SIZES = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 2, "scale_embedding": True}
for _side in ("encoder", "decoder"):
    _SIZES |= {f"{_side}_attention_heads": 3, f"{_side}_ffn_dim": 40}


def _pieces(path, corpus, codes, kind, **ids):
    """Train a SentencePiece model with the usual normalisation, and return its pieces."""
    lines = [line for code in codes for line in toy.lines(corpus / f"train.{code}")[:200]]
    lines += ["translate English to German French: 2 5 <>."] * 20
    with path.open("wb") as file:
        options = {"vocab_size": 90, "hard_vocab_limit": False, "minloglevel": 2, **ids}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type=kind, **options
        )
    model = sentencepiece.SentencePieceProcessor(str(path))
    return [model.id_to_piece(number) for number in range(len(model))]


def _numbered(path, pieces):
    ids = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    path.write_text(json.dumps(ids))
    return ids


def _t5(folder, corpus, **changes):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    size = len(_pieces(folder / "spiece.model", corpus, ["en", "de", "fr"], "unigram", **ids))
    toy.save({"tokenizer_class": "T5Tokenizer", "extra_ids": 2}, folder / "tokenizer_config.json")
    tasks = {
        f"translation_en_to_{code}": {"prefix": f"translate English to {name}: "}
        for code, name in (("de", "German"), ("fr", "French"))
    }
    sizes = {"d_model": 24, "d_kv": 10, "d_ff": 40, "num_layers": 2, "num_heads": 3}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    config = transformers.T5Config(
        vocab_size=size + 5,
        task_specific_params=tasks,
        decoder_start_token_id=0,
        **sizes,
        **changes,
    )
    return transformers.T5ForConditionalGeneration(config)


def _flan(folder, corpus):
    """T5 1.1, which is gated, and has an output layer of its own."""
    model = _t5(folder, corpus, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 5)
    return model


def _m2m(folder, corpus):
    pieces = _pieces(folder / "sentencepiece.bpe.model", corpus, ["en", "de", "fr"], "bpe")
    ids = _numbered(folder / "vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
    tags = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    toy.save({"additional_special_tokens": tags}, folder / "special_tokens_map.json")
    config = transformers.M2M100Config(vocab_size=len(ids) + len(tags) + 8, **_SIZES)
    return transformers.M2M100ForConditionalGeneration(config)


def _nllb(folder, corpus):
    pieces = _pieces(folder / "sentencepiece.bpe.model", corpus, ["en", "de", "fr"], "bpe")
    size = len(pieces) + 1
    added = {size + i: {"content": tag, "special": True} for i, tag in enumerate(NLLB_TAGS)}
    settings = {"additional_special_tokens": NLLB_TAGS, "added_tokens_decoder": added}
    toy.save(settings | {"tokenizer_class": "NllbTokenizer"}, folder / "tokenizer_config.json")
    config = transformers.M2M100Config(vocab_size=size + len(NLLB_TAGS) + 3, **_SIZES)
    return transformers.M2M100ForConditionalGeneration(config)


def _marian(folder, corpus, targets=("de",), **changes):
    tags = [f">>{tag}<<" for tag in ("deu", "fra")] if targets[1:] else []
    sides = [
        _pieces(folder / name, corpus, codes, "unigram")[3:]
        for name, codes in (("source.spm", ["en"]), ("target.spm", targets))
    ]
    ids = _numbered(folder / "vocab.json", ["</s>", "<unk>", *sorted(sum(sides, tags)), "<pad>"])
    settings = {"source_lang": "en", "target_lang": "mul" if tags else "de"}
    toy.save(settings, folder / "tokenizer_config.json")
    pad = {"pad_token_id": len(ids) - 1, "decoder_start_token_id": len(ids) - 1}
    config = transformers.MarianConfig(
        vocab_size=len(ids), activation_function="swish", **pad, **_SIZES | changes
    )
    model = transformers.MarianMTModel(config)
    model.final_logits_bias.normal_()
    return model


def _tagged_marian(folder, corpus):
    changes = {"share_encoder_decoder_embeddings": False, "scale_embedding": False}
    return _marian(folder, corpus, ("de", "fr"), **changes)


KINDS = {
    "t5": _t5,
    "flan": _flan,
    "m2m": _m2m,
    "nllb": _nllb,
    "marian": _marian,
    "tagged-marian": _tagged_marian,
}


def write(kind, folder, corpus):
    """Save a model of this kind with its tokeniser's files, and return the model."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model = KINDS[kind](folder, corpus).eval()
    with torch.no_grad():  # zeros and ones would hide mistakes
        for name, weight in model.named_parameters():
            if "embed_positions" not in name:
                weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: cc-by-4.0\n---\nA toy.\n")
    return model


def encoded(kind, folder, sources, targets):
    """Return transformers' own inputs and labels for English-German pairs."""
    options = {}
    if kind in ("m2m", "nllb"):
        codes = ("en", "de") if kind == "m2m" else ("eng_Latn", "deu_Latn")
        options = dict(zip(("src_lang", "tgt_lang"), codes, strict=True))
    tokeniser = transformers.AutoTokenizer.from_pretrained(folder, **options)
    prompt = {"t5": "translate English to German: ", "tagged-marian": ">>deu<< "}
    prompt = prompt.get("t5" if kind == "flan" else kind, "")
    sources = [prompt + line for line in sources]
    return tokeniser(sources, text_target=targets, padding=True, return_tensors="pt")
