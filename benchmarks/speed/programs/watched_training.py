"""Trains GPT-2 under DDP, without a watch and then with one, and prints what the watch costs.

torchrun --standalone --nproc-per-node 2 watched_training.py full|quick
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
import trainer

import ttrace

STEPS = 5


def train(*, watched: bool) -> tuple[list[torch.Tensor], dict[str, object]]:
    """The watch checks in every other step, and its own time is that of the optimizer's hooks."""
    torch.manual_seed(0)
    model, _ = trainer.gpt2(sys.argv[1] == "quick")
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    marks: list[float] = []
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
    watch = ttrace.watch(replica, optimizer, every=2, on_error="continue") if watched else None
    optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
    torch.manual_seed(1 + dist.get_rank())

    def step() -> None:
        tokens = torch.randint(model.config.vocab_size, (1, 256))
        optimizer.zero_grad()
        replica(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    for _ in range(STEPS):
        step()
    hooks = [end - begin for begin, end in zip(marks[::2], marks[1::2], strict=True)]
    cost = {
        "step": statistics.median(b - a for a, b in zip(marks[:-2:2], marks[2::2], strict=True)),
        "check": max(hooks[2::2]),
        "idle": max(hooks[1::2]),
    }
    weights = [parameter.detach().clone() for parameter in model.parameters()]
    if watch:
        model.transformer.h[1].mlp.c_fc.weight.data.view(torch.int32)[3, 5] ^= dist.get_rank()
        step(), step()
    return weights, cost | {"finding": watch and watch.finding}


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    (before, plain), (after, watched) = train(watched=False), train(watched=True)
    same = all(map(torch.equal, before, after))
    if dist.get_rank() == 0:
        print(json.dumps(watched | {"step": plain["step"], "same": same}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
