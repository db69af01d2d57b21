"""Runs a small Llama: Hugging Face's, or a port with fused matrices and other names.

ttrace check --reference 'python llama_port.py hf' --candidate 'python llama_port.py port'
"""

import argparse

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

import ttrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("implementation", choices=["hf", "port"])
parser.add_argument("--bug", choices=["swap", "swap-first", "swap-all", "theta", "same-layer"])
parser.add_argument("--layers", type=int, default=2)
for switch in ("interleaved", "flat", "own-weights", "train", "bf16"):
    parser.add_argument(f"--{switch}", action="store_true")
a = parser.parse_args()
WIDTH, HEADS, GROUPS, HEAD, INNER, VOCAB, BATCH = 32, 4, 2, 8, 64, 128, 2


def rotate(x: torch.Tensor) -> torch.Tensor:
    """RoPE, on the halves of each head or on neighbouring features."""
    theta = 500000.0 if a.bug == "theta" else 10000.0
    angles = torch.arange(x.shape[2])[:, None] / theta ** (torch.arange(0, HEAD, 2) / HEAD)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = (x[..., ::2], x[..., 1::2]) if a.interleaved else x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    """Queries, keys and values come from one matrix."""

    def __init__(self) -> None:
        super().__init__()
        self.wqkv = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * HEAD, bias=False)
        self.wo = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.wqkv(x).view(BATCH, -1, HEADS + 2 * GROUPS, HEAD).transpose(1, 2)
        q, k, v = heads.split([HEADS, GROUPS, GROUPS], 1)
        y = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        return self.wo(y.transpose(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    """The gate and the value come from one matrix."""

    def __init__(self) -> None:
        super().__init__()
        self.w13 = nn.Linear(WIDTH, 2 * INNER, bias=False)
        self.w2 = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.w13(x).chunk(2, -1)
        return self.w2(functional.silu(gate) * up)


class Block(nn.Module):
    """One layer."""

    def __init__(self) -> None:
        super().__init__()
        self.ln1, self.attn = nn.RMSNorm(WIDTH, 1e-6), Attention()
        self.ln2, self.ffn = nn.RMSNorm(WIDTH, 1e-6), FeedForward()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(self.ln1(x))
        return x + self.ffn(self.ln2(x))


class Port(nn.Module):
    """With --flat, its layers get one list of all tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.tok = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(a.layers))
        self.ln_f, self.out = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, VOCAB, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tok(tokens.flatten() if a.flat else tokens)
        for block in self.blocks:
            x = block(x)
        return self.out(self.ln_f(x)).view(*tokens.shape, VOCAB)


@torch.no_grad()
def convert(source: nn.Module, port: Port) -> None:
    """The norms are still all ones."""
    port.tok.weight.copy_(source.model.embed_tokens.weight)
    port.out.weight.copy_(source.lm_head.weight)
    for number, block in enumerate(port.blocks):
        layer = source.model.layers[0 if a.bug == "same-layer" else number]
        q, k, v, o = (getattr(layer.self_attn, f"{name}_proj").weight for name in "qkvo")
        if a.interleaved:
            q, k = (w.view(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).flatten(0, 2) for w in (q, k))
        halves = [layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]
        swapped = a.bug in ("swap-all", {0: "swap-first", 1: "swap"}.get(number, ""))
        block.attn.wqkv.weight.copy_(torch.cat([q, k, v]))
        block.attn.wo.weight.copy_(o)
        block.ffn.w13.weight.copy_(torch.cat(halves[::-1] if swapped else halves))
        block.ffn.w2.weight.copy_(layer.mlp.down_proj.weight)


torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCAB,
    hidden_size=WIDTH,
    intermediate_size=INNER,
    num_hidden_layers=a.layers,
    num_attention_heads=HEADS,
    num_key_value_heads=GROUPS,
)
model = source = LlamaForCausalLM(config)
batches = torch.randint(VOCAB, (2 if a.train else 1, BATCH, 12))
if a.implementation == "port":
    model = Port()
    if not a.own_weights:
        convert(source, model)
model.to(torch.bfloat16 if a.bf16 else torch.float32)
optimizer = torch.optim.AdamW(model.parameters()) if a.train else None
for ids in batches:
    with torch.set_grad_enabled(a.train), ttrace.trace(model, optimizer):
        logits = model(ids).logits if model is source else model(ids)
        if optimizer is not None:
            optimizer.zero_grad()
            functional.cross_entropy(logits.float().transpose(1, 2), ids.roll(-1, 1)).backward()
            optimizer.step()
