"""Records one step of a model of some shape, and prints how long that took.

recorded_job.py SHAPE FOLDER NOISE SIZE=NUMBER...
"""

import sys
import time

import torch
from torch import Tensor, nn

import ttrace

SIZES = {"layers": 24, "width": 8192, "tokens": 1024, "microbatches": 1}


class Experts(nn.Module):
    """Sends each token to one of two experts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        rows, result = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1)
        for number, expert in enumerate(self.experts):
            chosen = (tokens.flatten() % 2 == number).nonzero().squeeze(1)
            # Dispatchers differ in the order of an expert's rows.
            chosen = chosen.flip(0) if float(sys.argv[3]) else chosen
            result = result.index_add(0, chosen, expert(rows[chosen]))
        return result.view_as(x)


class Model(nn.Module):
    """`noise` stands for another kernel's round-off, so that the two runs' tensors all differ."""

    def __init__(self, shape: str, layers: int, width: int, noise: float) -> None:
        super().__init__()
        kinds = {
            "norms": lambda: nn.RMSNorm(width),
            "linears": lambda: nn.Linear(width, width),
            "experts": lambda: Experts(width),
        }
        self.noise = noise
        self.embedding = nn.Embedding(64, width)
        self.layers = nn.ModuleList(kinds[shape]() for _ in range(layers))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        x = x + torch.randn_like(x)
        for layer in self.layers:
            x = x * (1 + self.noise * torch.randn(x.shape[-1])).to(x.dtype)
            x = x + (layer(x, tokens) if isinstance(layer, Experts) else layer(x))
        return x


def main() -> None:
    shape, folder, noise, *given = sys.argv[1:]
    sizes = SIZES | {key: int(number) for key, number in (word.split("=") for word in given)}
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Model(shape, sizes["layers"], sizes["width"], float(noise)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    with ttrace.trace(model, path=f"{folder}-warm-up"):
        model(torch.zeros(1, 1, dtype=torch.long))
    start = time.perf_counter()
    with ttrace.trace(model, optimizer, path=folder, steps="0:1"):
        for _ in range(sizes["microbatches"]):
            output = model(torch.randint(64, (1, sizes["tokens"])))
            output.backward(torch.randn_like(output))
        optimizer.step()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
