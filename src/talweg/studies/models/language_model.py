"""A small causal transformer over bytes."""

import torch
from torch import Tensor, nn

VOCABULARY_SIZE = 256


class ByteTransformer(nn.Module):
    def __init__(self, context_length: int, width: int = 64, layer_count: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.positions = nn.Parameter(torch.randn(context_length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 2, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layer_count)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY_SIZE))
        self.mask = nn.Buffer(
            nn.Transformer.generate_square_subsequent_mask(context_length), persistent=False
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden_states = self.embedding(tokens) + self.positions
        for block in self.blocks:
            hidden_states = block(hidden_states, self.mask, is_causal=True)
        return self.head(hidden_states)
