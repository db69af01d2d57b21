"""An ordinary DDP script. --mpi: finds its rank with mpi4py, as DeepSpeed and many HPC scripts do.
ttrace record t -- mpirun -n 2 python mpi4py_job.py --mpi"""

import os
import sys

import torch
from torch import nn

rank, ranks, store = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), None
if "--mpi" in sys.argv:
    from mpi4py import MPI

    rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    store = MPI.COMM_WORLD.bcast(f"file://{os.getcwd()}/store{os.getpid()}")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
if ranks > 1:
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 16).chunk(ranks)[rank]).square().mean().backward()
    optimizer.step()
if ranks > 1:
    torch.distributed.barrier()
    print("trained", flush=True)
    del model
    torch.distributed.destroy_process_group()
