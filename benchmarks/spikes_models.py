"""The tiny models, data and optimisers of the spike benchmark. Nothing is downloaded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Muon, Optimizer

from talweg.studies.data import load_fashion_subset

Batch = tuple[Tensor, Tensor]
CONTEXT_LENGTH, VOCABULARY_SIZE = 32, 128


class TransformerBlock(nn.Module):
    """A pre-norm block: causal with RMSNorm, rotary positions and SwiGLU, or as in a ViT."""

    def __init__(self, width: int, head_count: int, is_llama: bool) -> None:
        super().__init__()
        norm = nn.RMSNorm if is_llama else nn.LayerNorm
        self.head_count, self.is_llama = head_count, is_llama
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, (4 if is_llama else 2) * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, self.head_count, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        if self.is_llama:
            query, key = apply_rotary_embedding(query), apply_rotary_embedding(key)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_llama)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        expanded = self.up(self.mlp_norm(hidden))
        if not self.is_llama:
            return hidden + self.down(F.gelu(expanded))
        gate, linear = expanded.chunk(2, -1)
        return hidden + self.down(F.silu(gate) * linear)


def apply_rotary_embedding(heads: Tensor) -> Tensor:
    length, half = heads.shape[-2], heads.shape[-1] // 2
    positions, indices = (torch.arange(count, device=heads.device) for count in (length, half))
    angles = positions[:, None] * 10_000 ** (-indices / half)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Llama(nn.Module):
    def __init__(
        self,
        width: int = 48,
        depth: int = 2,
        head_count: int = 2,
        vocabulary_size: int = VOCABULARY_SIZE,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.Sequential(
            *(TransformerBlock(width, head_count, True) for _ in range(depth))
        )
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Linear(49, width)
        self.positions = nn.Parameter(0.1 * torch.randn(16, width))
        self.blocks = nn.Sequential(*(TransformerBlock(width, 2, False) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.view(-1, 4, 7, 4, 7).transpose(2, 3).reshape(-1, 16, 49)
        return self.head(self.norm(self.blocks(self.patches(patches) + self.positions)).mean(1))


class MatrixConvolution(nn.Module):
    """A 3×3 convolution with BatchNorm. Its weight is a matrix, as torch's Muon requires."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, 9 * width) / (9 * width) ** 0.5)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(F.conv2d(hidden, self.weight.unflatten(1, (-1, 3, 3)), padding=1))


class ResNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, width, 4, 4, bias=False), nn.BatchNorm2d(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(MatrixConvolution(width), nn.ReLU(), MatrixConvolution(width))
            for _ in range(2)
        )
        self.head = nn.Linear(9 * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.stem(images)
        for block in self.blocks:
            hidden = F.relu(hidden + block(hidden))
        return self.head(F.avg_pool2d(hidden, 3, 2).flatten(1))


def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


@functools.cache
def load_text() -> Tensor:
    """The language reference that ships with Python, as ASCII bytes."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def sample_text(generator: torch.Generator) -> Batch:
    starts = torch.randint(len(load_text()) - CONTEXT_LENGTH, (16, 1), generator=generator)
    tokens = load_text()[starts + torch.arange(CONTEXT_LENGTH + 1)]
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


load_images = functools.cache(load_fashion_subset)


def sample_images(generator: torch.Generator) -> Batch:
    """Fashion-MNIST with random flips and noise, so that 3,000 images are not memorised."""
    images, labels = load_images()
    indices = torch.randint(len(images), (64,), generator=generator)
    images = images[indices].view(-1, 1, 28, 28)
    images = torch.cat([images[:32], images[32:].flip(-1)])
    return images + 0.5 * torch.randn(images.shape, generator=generator), labels[indices]


@dataclass(frozen=True)
class Problem:
    create_model: Callable[[], nn.Module]
    sample_batch: Callable[[torch.Generator], Batch]
    sgd_rate: float
    beta2: float
    held_out_batch_count: int
    """Enough that sampling error does not pass for a spike: 512 images or 1,024 tokens."""


PROBLEMS = {
    "llama": Problem(Llama, sample_text, 0.1, 0.95, 2),
    "vit": Problem(VisionTransformer, sample_images, 0.05, 0.999, 8),
    "resnet": Problem(ResNet, sample_images, 0.05, 0.999, 8),
}
OPTIMIZERS = ("sgd", "adamw", "muon")


def create_optimizers(name: str, problem: Problem, model: nn.Module) -> list[Optimizer]:
    """Muon takes the blocks' matrices, and AdamW all other parameters."""
    if name == "sgd":
        return [SGD(model.parameters(), problem.sgd_rate, momentum=0.9, weight_decay=1e-4)]
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2] if name == "muon" else []
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    adamw = AdamW(others, 3e-3, betas=(0.9, problem.beta2), fused=True)
    return [Muon(matrices, 3e-3, adjust_lr_fn="match_rms_adamw"), adamw] if matrices else [adamw]
