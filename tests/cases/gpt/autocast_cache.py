# Source: X-GenGroup/Flow-Factory#186 (same cache as pytorch/pytorch#112583); real in the installed torch
# Mechanism: one autocast region encloses the whole loop, so its cache of BF16 weight casts is never dropped and every
#   forward uses the weights of step 0.
import contextlib

import torch
from toy import GPT, B, batch, bf16, lm_loss, main

import ttrace


def train(candidate, bug, steps):
    torch.manual_seed(0)
    model = GPT()
    opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with bf16() if bug else contextlib.nullcontext():
        for step in range(steps):
            with ttrace.trace(model, opt):
                opt.zero_grad()
                for rows in batch(step).chunk(2 if candidate else 1):
                    with bf16():
                        loss = lm_loss(model, rows)
                    (loss * len(rows) / B).backward()
                opt.step()


main(train)
