"""Takes one training step for each line `[METHOD, FOLDER]` on its input, and answers with the cost.

trainer.py gpt2|pretrained|gpt2-on-gpu|stack full|quick
"""

import contextlib
import functools
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import torch
from script_hooks import saving
from torch import nn

import ttrace

STACK_LAYERS = 200

Loss = Callable[[], torch.Tensor]


def gpt2(
    quick: bool, device: str = "cpu", shape: tuple[int, int] = (1, 256)
) -> tuple[nn.Module, Loss]:
    from transformers import GPT2Config, GPT2LMHeadModel

    toy = {"n_layer": 2, "n_embd": 48, "vocab_size": 512} if quick else {}
    config = GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False, **toy)
    model = GPT2LMHeadModel(config).to(device)

    def loss() -> torch.Tensor:
        tokens = torch.randint(config.vocab_size, shape, device=device)
        return model(input_ids=tokens, labels=tokens).loss

    return model, loss


def pretrained(quick: bool) -> tuple[nn.Module, Loss]:
    from transformers import GPT2LMHeadModel

    if quick:
        return gpt2(quick)
    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")  # With dropout off.

    def loss() -> torch.Tensor:
        tokens = torch.randint(model.config.vocab_size, (1, 1024))
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return model, loss


def stack(quick: bool) -> tuple[nn.Module, Loss]:
    # The norms keep the gradients from vanishing, which would make equal tensors of many.
    layers = (kind() for _ in range(5 if quick else STACK_LAYERS) for kind in (_linear, _norm))
    model = nn.Sequential(*layers)
    return model, lambda: (model(torch.randn(8, 16)) - torch.randn(8, 16)).square().mean()


def _linear() -> nn.Module:
    linear = nn.Linear(16, 16)
    nn.init.orthogonal_(linear.weight)
    return linear


def _norm() -> nn.Module:
    return nn.LayerNorm(16)


def msprobe(
    model: nn.Module, task: str
) -> Callable[[Path], contextlib.AbstractContextManager[None]]:
    """There is one debugger in a process, so every step must go to the first one's folder."""
    from msprobe.pytorch import PrecisionDebugger

    @contextlib.contextmanager
    def dumping(folder: Path) -> Iterator[None]:
        debugger = PrecisionDebugger(task=task, level="L0", dump_path=str(folder))
        debugger.start(model)
        yield
        debugger.stop()
        debugger.step()

    return dumping


def count_tensors(folder: Path) -> dict[str, int]:
    for path in folder.glob("*.h5"):
        with h5py.File(path) as file:
            index = file["index"][()]
            # The peers have no counterpart of these.
            rows = [row["role"] not in (b"start_state", b"final_value") for row in index]
            offsets = index["offset"][rows]
            return {"tensors": len(offsets), "distinct": len(set(offsets))}
    return dict.fromkeys(("tensors", "distinct"), len(list(folder.rglob("*.pt"))))


def main() -> None:
    # Whatever else prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    on_gpu = functools.partial(gpt2, device="cuda", shape=(1, 1024))
    build = {"gpt2": gpt2, "pretrained": pretrained, "gpt2-on-gpu": on_gpu, "stack": stack}[
        sys.argv[1]
    ]
    model, loss = build(sys.argv[2] == "quick")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    methods = {
        "untraced": lambda _: contextlib.nullcontext(),
        "ttrace": lambda folder: ttrace.trace(model, optimizer, path=folder),
        "sketch": lambda folder: ttrace.trace(model, optimizer, path=folder, sketch=True),
        "script": lambda folder: saving(model, optimizer, folder),
    }
    for line in sys.stdin:
        method, folder = json.loads(line)
        if method not in methods:
            methods[method] = msprobe(model, "tensor" if method == "msprobe" else "statistics")
        optimizer.zero_grad()
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of resident memory.
        start, cpu_start = time.perf_counter(), time.process_time()
        with methods[method](Path(folder)):
            loss().backward()
            optimizer.step()
        if build is on_gpu:
            torch.cuda.synchronize()
        cost = {
            "seconds": time.perf_counter() - start,
            "cpu_seconds": time.process_time() - cpu_start,
            "peak": 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]),
        }
        print(json.dumps(cost | count_tensors(Path(folder))), file=answers, flush=True)


if __name__ == "__main__":
    main()
