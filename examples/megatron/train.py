"""Trains a small Megatron-Core GPT on CPU, or with --cuda on GPUs.

torchrun --standalone --nproc-per-node 2 train.py --style llama --bf16 --tp 2

Ranks that the other axes leave over are data-parallel.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

if "--cuda" not in sys.argv:
    import cpu_shim  # noqa: F401  (must come before megatron; it makes `.cuda()` do nothing)

# isort: split
import bugs
import context_parallel
import model
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

import ttrace


def parse_arguments() -> argparse.Namespace:
    """Most flags stand for the Megatron setting of a similar name."""
    parser = argparse.ArgumentParser(description=__doc__)
    numbers = (
        "tp=1 pp=1 vpp=1 cp=1 ep=1 first-stage-layers=0 layers=4 hidden=64 experts=0 seq=16 "
        "vocab=128 padded-vocab=0 micro-batch=2 global-batch=8 steps=2 seed=0 data-seed=0"
    )
    for name, default in (number.split("=") for number in numbers.split()):
        parser.add_argument(f"--{name}", type=int, default=int(default))
    switches = (
        "bf16 fp16 sp dist-opt overlap batch-p2p untied qk-norm fused-attention fused-ce "
        "per-token-loss mask-padding megatron-init bias cuda"
    )
    for name in switches.split():
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--style", choices=["gpt2", "llama"], default="gpt2")
    parser.add_argument("--recompute", choices=["full", "selective"])
    parser.add_argument("--dispatcher", choices=["alltoall", "allgather"], default="alltoall")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--loss-scale", type=float, default=1024.0)
    parser.add_argument("--bug", choices=sorted(bugs.BUGS), action="append", default=[])
    parser.add_argument("--size", type=float, default=0.01, help="of a fault in bugs/faults.py")
    parser.add_argument("--save", help="write each rank's weights and gradients to SAVE.<rank>")
    return parser.parse_args()


def microbatches(a: argparse.Namespace, step: int) -> Iterator[torch.Tensor]:
    """This rank's share of one global batch of noisy counting sequences."""
    rng = torch.Generator().manual_seed(1000 * a.data_seed + step)
    hops = torch.randint(1, 4, (a.global_batch, a.seq + 1), generator=rng)
    start = torch.randint(a.vocab, (a.global_batch, 1), generator=rng)
    rows = ((start + hops.cumsum(1)) % a.vocab).split(a.micro_batch)
    return iter(rows[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()])


def forward_step(batches: Iterator[torch.Tensor], gpt: Any) -> tuple[torch.Tensor, Any]:
    """One microbatch's losses for each token, and the function that reduces them."""
    rows = next(batches).cuda()
    length = rows.shape[1] - 1
    tokens, positions, labels = context_parallel.split(rows)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1).cuda()

    def reduce(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, float]]:
        total, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int).cuda()
        return total, count, {"loss": total.item() / count.item()}

    return gpt(tokens, positions, future, labels=labels), reduce


def train_step(a: argparse.Namespace, chunks: list[Any], optimizer: Any, step: int) -> float:
    """Forward and backward over the global batch, then the update. Returns the mean loss."""
    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    data = [microbatches(a, step) for _ in chunks]
    results = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=data if a.vpp > 1 else data[0],
        model=chunks,
        num_microbatches=a.global_batch // (a.micro_batch * mpu.get_data_parallel_world_size()),
        seq_length=a.seq,
        micro_batch_size=a.micro_batch,
        forward_only=False,
    )
    optimizer.step()
    total = torch.tensor([sum(r["loss"] for r in results), len(results)], dtype=torch.double).cuda()
    dist.all_reduce(total)
    return float(total[0] / total[1])


def main() -> None:
    """Sets up, trains and saves."""
    a = parse_arguments()
    torch.set_num_threads(1)
    if a.cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if a.cuda else "gloo", timeout=timedelta(minutes=3))
    mpu.initialize_model_parallel(
        a.tp,
        a.pp,
        a.vpp if a.vpp > 1 else None,
        context_parallel_size=a.cp,
        expert_model_parallel_size=a.ep,
    )
    torch.manual_seed(1234 + a.seed)
    model_parallel_cuda_manual_seed(1234 + a.seed)
    config = model.make_config(a)
    gpts = model.build_gpts(a, config)
    switches = [bugs.BUGS[name] for name in a.bug]
    for switch in (switch for switch in switches if switch in bugs.EARLY):
        switch(bugs.Job(gpts, a.size))
    chunks, optimizer = model.wrap(a, config, gpts)
    for switch in (switch for switch in switches if switch not in bugs.EARLY):
        switch(bugs.Job(gpts, a.size, chunks, optimizer))

    for step in range(a.steps):
        with ttrace.trace(chunks, optimizer):
            loss = train_step(a, chunks, optimizer, step)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss}", flush=True)

    if a.save:
        state = [(p.detach(), p.main_grad) for gpt in gpts for p in gpt.parameters()]
        torch.save(state, f"{a.save}.{dist.get_rank()}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
