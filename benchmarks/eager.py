"""The same Transformer as a plain eager PyTorch model, as a baseline for speed.

It has torch's own layers, autocast and fused AdamW, and trains on raymt's padded micro-batches.
Like raymt, it has no dropout inside attention or the feed-forward layer, keeps cuDNN's attention
off, and reads from the device once in an update.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raymt.config.schema import ModelSettings
from raymt.data.batching import BatchStream
from raymt.data.vocabulary import DEFAULT_IDS
from raymt.model.backbones.positions import position_table
from raymt.model.forward import autocast
from raymt.model.paths.sentences import to_device
from raymt.planning.plan import TrainPlan


class EagerModel(nn.Module):
    def __init__(self, settings: ModelSettings, source_pieces: int, target_pieces: int) -> None:
        super().__init__()
        self.width, self.drop = settings.width, nn.Dropout(settings.dropout)
        self.source, self.target = (
            nn.Embedding(pieces, self.width) for pieces in (source_pieces, target_pieces)
        )
        for embedding in (self.source, self.target):
            nn.init.normal_(embedding.weight, std=self.width**-0.5)

        def layers(kind: type[nn.Module], count: int) -> nn.ModuleList:
            shape = self.width, settings.heads, settings.feed_forward, 0.0
            made = [kind(*shape, batch_first=True, norm_first=True) for _ in range(count)]
            for layer in made:  # dropout on each block's output only
                layer.dropout1 = layer.dropout2 = layer.dropout3 = self.drop
            return nn.ModuleList(made)

        self.encoder = layers(nn.TransformerEncoderLayer, settings.encoder_layers)
        self.decoder = layers(nn.TransformerDecoderLayer, settings.decoder_layers)
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(self.width), nn.LayerNorm(self.width)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the summed label-smoothed loss."""
        x, padding = self._embed(self.source, source), source == DEFAULT_IDS.pad_id
        for layer in self.encoder:
            x = layer(x, src_key_padding_mask=padding)
        memory = self.encoder_norm(x)
        shifted = functional.pad(target[:, :-1], (1, 0), value=DEFAULT_IDS.bos_id)
        y = self._embed(self.target, shifted)
        future = nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device)
        for layer in self.decoder:
            y = layer(y, memory, future, memory_key_padding_mask=padding, tgt_is_causal=True)
        logits = functional.linear(self.decoder_norm(y), self.target.weight).flatten(0, 1)
        return functional.cross_entropy(
            logits,
            target.flatten(),
            ignore_index=DEFAULT_IDS.pad_id,
            reduction="sum",
            label_smoothing=0.1,
        )

    def _embed(self, embedding: nn.Embedding, tokens: Tensor) -> Tensor:
        positions = position_table(tokens.shape[1], self.width, tokens.device)[: tokens.shape[1]]
        return self.drop(embedding(tokens) * math.sqrt(self.width) + positions)


class EagerTrainer:
    def __init__(self, plan: TrainPlan, device: torch.device, dtype: torch.dtype) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)
        (task,), architecture = plan.tasks, plan.architecture
        sizes = (architecture.sizes[code] for code in task.direction)
        self._model = EagerModel(architecture.settings, *sizes).to(device)
        self._optimiser = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=True)
        self._stream = BatchStream(plan.corpora[task.corpora[0][0]], plan.settings.batch_tokens, 1)
        self._accumulate, self._device, self._dtype = plan.settings.accumulate, device, dtype

    def step(self, number: int) -> int:
        """Make one update, and return its target tokens."""
        first = number * self._accumulate
        batches = [self._stream.batch(first + n) for n in range(self._accumulate)]
        tokens = sum(batch.target_tokens for batch in batches)
        for batch in batches:
            source, target = (
                to_device(side, self._device) for side in (batch.source, batch.target)
            )
            with autocast(self._device, self._dtype):
                loss = self._model(source, target) / tokens
            loss.backward()
        if not nn.utils.clip_grad_norm_(self._model.parameters(), 1.0).isfinite():
            raise FloatingPointError("the baseline's gradient is not finite")
        self._optimiser.step()
        self._optimiser.zero_grad()
        return tokens
