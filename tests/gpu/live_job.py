"""One data-parallel MLP on any device: live_job.py {path|against} FOLDER [--bug|--stray] [--cuda]"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import ttrace

argument, folder, *flags = sys.argv[1:]
kind = "cuda" if "--cuda" in flags else "cpu"
device = torch.device(kind, int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device(kind)
torch.get_device_module(kind).set_device(device)
dist.init_process_group("nccl" if kind == "cuda" else "gloo")
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).to(device)
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters())

timeout = 5 if "--stray" in flags else 300


def report_and_leave(_kind, error, _frames):
    os.write(1, f"\nerror: {error}\n".encode())
    os._exit(0)


if "--stray" in flags:
    sys.excepthook = report_and_leave

for step in range(2):
    batch = torch.randn(16, 64, generator=torch.Generator().manual_seed(step))
    with ttrace.trace(model, optimizer, timeout=timeout, **{argument: folder}) as check:
        optimizer.zero_grad()
        rows = batch.chunk(dist.get_world_size())[dist.get_rank()]
        model(rows.to(device)).square().mean().backward()
        if "--bug" in flags:
            layers[2].weight.grad *= 2
        optimizer.step()
        if "--stray" in flags and step == 1 and dist.get_rank() == 1:
            time.sleep(3 * timeout)
            os._exit(0)
        # One of the job's own collectives is still under way as the block ends.
        pending = dist.all_reduce(ones := torch.ones(1 << 20, device=device), async_op=True)
    pending.wait()
    assert ones[-1] == dist.get_world_size()

if check is not None:
    found = [(finding.module, finding.phase) for finding in check.report.findings]
    os.write(1, f"\nresult: {check.report.verdict} {found}\n".encode())
dist.barrier()
dist.destroy_process_group()
