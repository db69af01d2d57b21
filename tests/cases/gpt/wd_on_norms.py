# Source: verl-project/verl#5070 (fix #7215); ServiceNow/Fast-LLM#545
# Mechanism: the optimizer gets one parameter group, so norm gains and biases are decayed too (decay 0.01, the default
#   there). BF16 autocast, FP32 weights.

import torch
from toy import GPT, B, batch, bf16, lm_loss, main

import ttrace


def train(candidate, bug, steps):
    torch.manual_seed(0)
    model = GPT()
    decay = 0.01
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": decay},
        {
            "params": [p for p in model.parameters() if p.dim() < 2],
            "weight_decay": decay if bug else 0.0,
        },
    ]
    opt = torch.optim.AdamW(groups, lr=1e-3)
    for step in range(steps):
        with ttrace.trace(model, opt):
            opt.zero_grad()
            for rows in batch(step).chunk(2 if candidate else 1):
                with bf16():
                    loss = lm_loss(model, rows)
                (loss * len(rows) / B).backward()
            opt.step()


main(train)
