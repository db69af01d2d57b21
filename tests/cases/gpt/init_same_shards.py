# Source: pytorch/torchtitan#3106 (open); the equal-shards half is real in the installed torch with CPU shards
# Mechanism: FSDP2 shards are initialised in place from one CPU seed, so both ranks draw the same numbers and each
#   weight is its top half twice. The clean candidate seeds each rank differently. BF16 compute.
import torch
from torch import nn
from toy import GPT, RANK, WORLD, batch, bf16, lm_loss, main

import ttrace


def train(candidate, bug, steps):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = GPT()
    if candidate:
        for module in [*model.blocks, model]:
            fully_shard(module)
        torch.manual_seed(1 if bug else 1 + RANK)
        for p in model.parameters():
            if p.dim() == 2:
                nn.init.normal_(p, std=0.02)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        with ttrace.trace(model, opt):
            opt.zero_grad()
            with bf16():
                loss = lm_loss(model, batch(step).chunk(WORLD)[RANK])
            loss.backward()
            opt.step()


main(train)
