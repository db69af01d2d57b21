"""Runs the pretrained GPT-2 on a sentence: Hugging Face's, or a port of it.

ttrace check --reference 'python gpt2_port.py hf' --candidate 'python gpt2_port.py port'
"""

import argparse

import torch
import transformers
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("implementation", choices=["hf", "port"])
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--gelu", choices=["tanh", "none"], default="tanh", help="its approximation")
a = parser.parse_args()
WIDTH, HEADS = 768, 12


class Attention(nn.Module):
    """Has a matrix each for queries, keys and values, and takes [position, batch, feature]."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part(x).unflatten(2, (HEADS, -1)) for part in (self.query, self.key, self.value))
        scores = torch.einsum("qbhd,kbhd->bhqk", q, k) / q.shape[-1] ** 0.5
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        return self.out(torch.einsum("bhqk,kbhd->qbhd", weights, v).flatten(2))


class Block(nn.Module):
    """One layer."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.second_norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.down(functional.gelu(self.up(self.second_norm(x)), approximate=a.gelu))


class Port(nn.Module):
    """Takes its weights from Hugging Face's model."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.tokens, self.positions = source.wte, nn.Parameter(source.wpe.weight.data)
        self.blocks, self.norm = nn.Sequential(*(Block() for _ in source.h)), source.ln_f
        for block, layer in zip(self.blocks, source.h, strict=True):
            block.first_norm, block.second_norm = layer.ln_1, layer.ln_2
            attention, fused = block.attention, layer.attn.c_attn
            linears = [
                attention.query,
                attention.key,
                attention.value,
                attention.out,
                block.up,
                block.down,
            ]
            plain = [layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj]
            weights = [*fused.weight.chunk(3, 1), *(module.weight for module in plain)]
            biases = [*fused.bias.chunk(3), *(module.bias for module in plain)]
            for linear, weight, bias in zip(linears, weights, biases, strict=True):
                linear.load_state_dict({"weight": weight.T, "bias": bias})

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids.T) + self.positions[: ids.shape[1], None]
        return self.norm(self.blocks(x)).transpose(0, 1) @ self.tokens.weight.T


text = "A missing all-reduce crashes nothing, barely moves the loss, and ruins a whole run."
ids = transformers.AutoTokenizer.from_pretrained(a.model)(text, return_tensors="pt").input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(a.model, use_cache=False)
if a.implementation == "port":
    model = Port(model.transformer)
with torch.no_grad():
    model(ids)
