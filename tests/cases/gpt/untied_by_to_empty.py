# Source: verl-project/verl#7834 (fix #7835); Modalities/modalities#357; real in the installed torch
# Mechanism: a tied model is built on the meta device; to_empty gives the head its own storage, and loading the
#   checkpoint fills both copies with equal values. The tie is gone and each copy gets only its own gradient. BF16
#   autocast.
import torch
from toy import GPT, B, batch, bf16, lm_loss, main

import ttrace


def tied():
    model = GPT()
    model.head.weight = model.embed.weight
    return model


def train(candidate, bug, steps):
    torch.manual_seed(0)
    model = tied()
    if candidate:
        checkpoint = model.state_dict()
        with torch.device("meta"):
            model = tied()
        model.to_empty(device="cpu")
        if not bug:
            model.head.weight = model.embed.weight
        model.load_state_dict(checkpoint)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        with ttrace.trace(model, opt):
            opt.zero_grad()
            for rows in batch(step).chunk(2 if candidate else 1):
                with bf16():
                    loss = lm_loss(model, rows)
                (loss * len(rows) / B).backward()
            opt.step()


main(train)
