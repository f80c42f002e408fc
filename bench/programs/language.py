"""Transformers."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import Program, training


def _pieces(batch: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Attention in float64 is not fused, so the reference takes one sequence at a time."""
    return batch.split(1) if dtype is torch.float64 else [batch]


def _next_token_losses(
    logits: Callable[[Tensor], Tensor], batch: Tensor, dtype: torch.dtype
) -> Iterator[Tensor]:
    for x in _pieces(batch, dtype):
        loss = functional.cross_entropy(logits(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())
        yield loss * len(x) / len(batch)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class _LlamaLayer(nn.Module):
    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        hidden, self.head = 11 * width // 4, head
        self.qkv = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, 3 * width, False))
        self.up = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, 2 * hidden, False))
        self.projection, self.down = nn.Linear(width, width, False), nn.Linear(hidden, width, False)

    def forward(self, x: Tensor, *turns: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head)).transpose(1, 2).chunk(3, 1)
        q, k = _rotated(q, *turns), _rotated(k, *turns)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(x).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def llama(dtype: torch.dtype, tokens: int) -> Program:
    """Four layers of width 1024, with heads of 128. A step has 8192 tokens in all."""
    width, head, words = 1024, 128, 8192
    embedding, layers = nn.Embedding(words, width), [_LlamaLayer(width, head) for _ in range(4)]
    last = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, words, False))
    model = nn.ModuleList([embedding, *layers, last]).to(dtype)
    angles = torch.outer(torch.arange(tokens), 1e-4 ** (torch.arange(0, head, 2) / head))
    turns = [x.repeat(1, 2).to(dtype) for x in (angles.cos(), angles.sin())]
    batch = torch.randint(words, (8192 // tokens, tokens + 1))

    def logits(x: Tensor) -> Tensor:
        x = embedding(x)
        for layer in layers:
            x = layer(x, *turns)
        return last(x)

    return training(model, lambda: _next_token_losses(logits, batch, dtype))


def gpt2(dtype: torch.dtype) -> Program:
    """Hugging Face's GPT-2 small, on 8 sequences of 1024 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    model: nn.Module = GPT2LMHeadModel(config)
    model.to(dtype)
    batch = torch.randint(config.vocab_size, (8, config.n_positions + 1))
    return training(model, lambda: _next_token_losses(lambda x: model(x).logits, batch, dtype))


def _bert_layers(count: int, dtype: torch.dtype) -> nn.Module:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, count, enable_nested_tensor=False).to(dtype)


def encoder(dtype: torch.dtype) -> Program:
    """Six of PyTorch's layers at BERT's width, on 16 padded sequences of up to 512 tokens."""
    model = _bert_layers(6, dtype)
    x, wanted = torch.randn(2, 16, 512, 768).to(dtype)
    padding = torch.arange(512) >= torch.randint(256, 513, (16, 1))
    return training(model, lambda: [functional.mse_loss(model(x, None, padding), wanted)])


def compiled_layers(dtype: torch.dtype) -> Program:
    """Two such layers under torch.compile, on 8 sequences of 1024 tokens."""
    model = _bert_layers(2, dtype)
    x, wanted = torch.randn(2, 8, 1024, 768).to(dtype)

    def loss() -> Tensor:
        return functional.mse_loss(model(x), wanted)

    run = loss if dtype is torch.float64 else torch.compile(loss, fullgraph=True)
    return training(model, lambda: [run()])
