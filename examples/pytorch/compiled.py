"""Trains a small model eagerly, or compiled, or compiled by a backend that has a bug.

ttrace check --reference 'python compiled.py' --candidate 'python compiled.py --backend inductor'
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

import ttrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", choices=["mlp", "llama", "gpt2", "convolutions"], default="mlp")
parser.add_argument("--backend", help="one of torch's, bad-forward or bad-backward")
parser.add_argument("--what", choices=["model", "in-place", "blocks", "step"], default="model")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--dropout", type=float, default=0.0)
a = parser.parse_args()
DTYPE = torch.bfloat16 if a.bf16 else torch.float32
aten = torch.ops.aten


class Block(nn.Module):
    """A residual MLP."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(32, 64), activation, nn.Linear(64, 32)
        self.dropout = nn.Dropout(a.dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.dropout(self.down(self.activation(self.up(x))))


class Net(nn.Module):
    """Only block 1 has a GELU, which is what the bad backends get wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        self.blocks = nn.Sequential(Block(nn.SiLU()), Block(nn.GELU()), Block(nn.SiLU()))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(ids)))


def build() -> nn.Module:
    """The model that --model names."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if a.model == "llama":
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(intermediate_size=64, use_cache=False, **sizes)
        )
    if a.model == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), a.dropout)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(use_cache=False, **sizes, **rates)
        )
    if a.model == "convolutions":
        layers = [
            nn.Sequential(
                nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16), nn.ReLU()
            )
            for _ in range(2)
        ]
        return nn.Sequential(nn.Embedding(64, 32), *layers, nn.Linear(32, 64))
    return Net()


def miscompile(op: Any) -> Callable[..., Any]:
    """A graph pass that takes GELU's tanh form for its exact one, in this op."""

    def compiler(graph: torch.fx.GraphModule, _inputs: Any) -> Any:
        for node in graph.graph.find_nodes(op="call_function", target=op):
            node.kwargs = {"approximate": "tanh"}
        graph.recompile()
        return make_boxed_func(graph.forward)

    return aot_autograd(fw_compiler=compiler, bw_compiler=compiler)


def loss_of(ids: torch.Tensor) -> torch.Tensor:
    """Each token predicts the next."""
    result = model(ids)
    logits = getattr(result, "logits", result)
    return functional.cross_entropy(logits.float().transpose(1, 2), ids.roll(-1, 1))


torch.manual_seed(0)
model = build().to(DTYPE)
optimizer = torch.optim.AdamW(model.parameters())
wrong = {"bad-forward": aten.gelu.default, "bad-backward": aten.gelu_backward.default}
backend = miscompile(wrong[a.backend]) if a.backend in wrong else a.backend
if backend and a.what == "model":
    model = torch.compile(model, backend=backend, fullgraph=True)
elif backend and a.what == "step":
    loss_of = torch.compile(loss_of, backend=backend)
elif backend:
    for module in model.blocks if a.what == "blocks" else [model]:
        module.compile(backend=backend, fullgraph=True)

for ids in torch.randint(64, (2, 4, 16)):
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        loss_of(ids).backward()
        optimizer.step()
