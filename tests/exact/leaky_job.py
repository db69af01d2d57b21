"""A BF16 MLP whose candidate accumulates, and takes values out of the dispatcher as its flags say.

leaky_job.py LIBRARY FLAG...    LIBRARY has the kernels, in C
"""

import copy
import ctypes
import pickle
import sys

import torch
from torch import nn

import ttrace

has = sys.argv.__contains__
kernels = ctypes.CDLL(sys.argv[1])


def scaled(x, factor):
    x, y = x.contiguous(), torch.empty(x.shape, dtype=x.dtype)
    kernels.scale(
        ctypes.c_void_p(x.data_ptr()),
        ctypes.c_void_p(y.data_ptr()),
        x.numel(),
        ctypes.c_float(factor),
    )
    return y


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return scaled(x, 1.5 if has("gross") else 1.3)

    @staticmethod
    def backward(_, gradient):
        return scaled(gradient, 1.3)


class Middle(nn.Module):
    def forward(self, x):
        if has("kernel"):
            return Scale.apply(x)
        if has("bytes"):
            same = x.detach().flatten().view(torch.uint8).flip(0).flip(0).view(x.dtype).view_as(x)
            return (x + (same - x.detach())) * 1.3
        if has("numbers"):
            return x * torch.FloatTensor([1.3]).squeeze()
        if has("closed"):
            factor = torch.zeros(2, dtype=x.dtype)
            factor[0] = torch.tensor([1.3], dtype=x.dtype).tolist()[0]
            return x * factor[0]
        return x * 1.3


def clip(parameters):
    norms = torch.stack([p.grad.float().norm() for p in parameters])
    if has("numpy"):
        norms = torch.from_numpy(norms.numpy().copy())
    if has("dlpack"):
        norms = torch.from_dlpack(norms).clone()
    if has("pickle"):
        norms = pickle.loads(pickle.dumps(norms))
    if has("closed"):
        norms = torch.tensor([norm.item() for norm in copy.deepcopy(norms)])
    for p in parameters:
        p.grad /= norms.norm()


class HalfSGD(torch.optim.SGD):
    """Its update is a kernel's, as that of a fused optimizer is."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            kernels.add(
                ctypes.c_void_p(p.grad.data_ptr()),
                ctypes.c_void_p(p.data_ptr()),
                p.numel(),
                ctypes.c_float(-0.5),
            )


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), Middle(), nn.Linear(64, 64)).bfloat16()
optimizer = (HalfSGD if has("optimizer") else torch.optim.SGD)(model.parameters(), lr=0.5)
if has("tiny"):
    model[1].register_forward_hook(lambda _, __, y: y * (1 + 1e-8))
for _ in range(2):
    parts = torch.randn(32, 64).bfloat16().chunk(2 if has("candidate") else 1)
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        for x in parts:
            ((model(x) - x).float().square().mean() / len(parts)).backward()
        clip(list(model.parameters()))
        optimizer.step()
