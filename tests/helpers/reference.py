"""The same model from torch's own layers, with none of raymt's forward code."""

import math

import torch
from torch import nn
from torch.func import functional_call

_ENCODER = {
    "self_norm.": "norm1.",
    "self_in.": "self_attn.in_proj_",
    "self_out.": "self_attn.out_proj.",
    "feed_norm.": "norm2.",
    "feed_in.": "linear1.",
    "feed_out.": "linear2.",
}
_DECODER = _ENCODER | {
    "cross_norm.": "norm2.",
    "cross_out.": "multihead_attn.out_proj.",
    "feed_norm.": "norm3.",
}


def embed(embedding, tokens):
    width = embedding.shape[1]
    angles = torch.tensor(
        [[p / 10_000 ** (i / width) for i in range(0, width, 2)] for p in range(tokens.shape[1])]
    )
    return embedding[tokens] * math.sqrt(width) + torch.cat([angles.sin(), angles.cos()], 1)


def logits(settings, encoder, decoder, source_embedding, target_embedding, source, target, output):
    """Return logits [sentences, length, vocabulary] for padded ids that end in EOS."""
    shape = settings.width, settings.heads, settings.feed_forward, 0.0
    options = {"batch_first": True, "norm_first": True}
    x = embed(source_embedding, source)
    for i in range(settings.encoder_layers):
        layer = nn.TransformerEncoderLayer(*shape, **options)
        layer.self_attn.forward = _self_attention(layer.self_attn, settings.rotary)
        masks = {"src_key_padding_mask": source == 0}
        x = functional_call(layer, _renamed(encoder, i, _ENCODER), (x,), masks, strict=True)
        x = _adapted(x, encoder, i)
    memory = _norm(x, encoder)

    y = embed(target_embedding, torch.cat([torch.full((len(target), 1), 2), target[:, :-1]], 1))
    future = torch.ones(y.shape[1], y.shape[1]).triu(1).bool()
    for i in range(settings.decoder_layers):
        layer, weights = (
            nn.TransformerDecoderLayer(*shape, **options),
            _renamed(decoder, i, _DECODER),
        )
        layer.self_attn.forward = _self_attention(layer.self_attn, settings.rotary)
        for end in ("weight", "bias"):
            parts = [decoder[f"{i}.cross_{part}.{end}"] for part in ("query", "memory")]
            weights[f"multihead_attn.in_proj_{end}"] = torch.cat(parts)
        masks = {"tgt_mask": future, "memory_key_padding_mask": source == 0}
        y = functional_call(layer, weights, (y, memory), masks, strict=True)
        y = _adapted(y, decoder, i)
    return _norm(y, decoder) @ output.T


def step_loss(worker, step, layers_of, embedding_of, output_of=None):
    """Return the sum of the directions' smoothed losses, each over its tokens in the whole step."""
    plan, sums, tokens = worker.plan, {}, {}
    for microbatch in plan.schedule.microbatches(step):
        batch, (s, t) = (
            worker.reader.get_stream(microbatch.corpus).batch(microbatch.number),
            microbatch.task.direction,
        )
        source, target = torch.from_numpy(batch.source), torch.from_numpy(batch.target)
        halves = layers_of("encoder", (s, t)), layers_of("decoder", (s, t))
        output = (output_of or embedding_of)(t)
        scores = logits(
            plan.architecture.settings,
            *halves,
            embedding_of(s),
            embedding_of(t),
            source,
            target,
            output,
        )
        loss = nn.functional.cross_entropy(
            scores.flatten(0, 1),
            target.flatten(),
            ignore_index=0,
            label_smoothing=0.1,
            reduction="sum",
        )
        sums[s, t] = sums.get((s, t), 0) + loss
        tokens[s, t] = tokens.get((s, t), 0) + int((target != 0).sum())
    return sum(sums[direction] / tokens[direction] for direction in sums)


def parameters(worker):
    """A copy of every module's named tensors, for autograd."""
    return {
        name: {key: tensor.clone().requires_grad_() for key, tensor in module.tensors.items()}
        for name, module in worker.modules.items()
    }


def flat_gradient(tensors):
    return torch.cat([tensor.grad.flatten() for tensor in tensors.values()])


def _self_attention(module, rotary):
    """Return the module's forward pass, or one that turns queries and keys as complex numbers."""

    def turned(x):
        size = x.shape[3]
        angles = torch.arange(x.shape[2])[:, None] / 10_000 ** (torch.arange(0, size, 2) / size)
        z = torch.complex(*x.chunk(2, 3)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], 3)

    def forward(x, *_, attn_mask=None, key_padding_mask=None, **__):
        inputs = nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias)
        query, key, value = inputs.unflatten(2, (3, module.num_heads, -1)).permute(2, 0, 3, 1, 4)
        hidden = attn_mask if key_padding_mask is None else key_padding_mask[:, None, None]
        scores = turned(query) @ turned(key).mT / math.sqrt(key.shape[3])
        weights = scores.masked_fill(hidden.bool(), -math.inf).softmax(3)
        return module.out_proj((weights @ value).transpose(1, 2).flatten(2)), None

    return forward if rotary else module.forward


def _adapted(x, weights, layer):
    if f"{layer}.adapter_in.weight" not in weights:
        return x
    norm, down, up = (
        [weights[f"{layer}.adapter_{part}.{end}"] for end in ("weight", "bias")]
        for part in ("norm", "in", "out")
    )
    inner = nn.functional.linear(nn.functional.layer_norm(x, x.shape[-1:], *norm), *down)
    return x + nn.functional.linear(inner.relu(), *up)


def _renamed(weights, layer, names):
    return {
        theirs + end: weights[f"{layer}.{ours}{end}"]
        for ours, theirs in names.items()
        for end in ("weight", "bias")
    }


def _norm(x, weights):
    return nn.functional.layer_norm(x, x.shape[-1:], weights["norm.weight"], weights["norm.bias"])
