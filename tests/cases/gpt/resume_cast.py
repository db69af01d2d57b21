# Source: pytorch/pytorch#43706 (open); real in the installed torch
# Mechanism: Optimizer.load_state_dict casts floating state to the dtype of its parameter, so after a resume the FP32
#   master weights and moments of a BF16 model are BF16 for good. The reference trains on; the candidate saves and
#   resumes after 10 steps. The two steps after that are traced.
import copy

import torch
from toy import GPT, batch, lm_loss, main

import ttrace


class MasterAdam(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-4})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            s = self.state[p]
            if not s:
                s.update(
                    step=0,
                    master=p.float(),
                    exp_avg=torch.zeros(p.shape),
                    exp_avg_sq=torch.zeros(p.shape),
                )
            s["step"] += 1
            g = p.grad.to(s["exp_avg"].dtype)
            s["exp_avg"].lerp_(g, 0.1)
            s["exp_avg_sq"].lerp_(g * g, 0.001)
            root = (s["exp_avg_sq"] / (1 - 0.999 ** s["step"])).sqrt() + 1e-8
            s["master"].addcdiv_(
                s["exp_avg"], root, value=-self.param_groups[0]["lr"] / (1 - 0.9 ** s["step"])
            )
            p.copy_(s["master"])


def train(candidate, bug, steps):
    torch.manual_seed(0)
    model = GPT().bfloat16()
    opt = MasterAdam(model.parameters())

    def one(step):
        opt.zero_grad()
        loss = lm_loss(model, batch(step))
        loss.backward()
        opt.step()

    for step in range(10):
        one(step)
    if candidate:
        saved = copy.deepcopy(opt.state_dict())
        opt = MasterAdam(model.parameters())
        opt.load_state_dict(saved)
        if not bug:
            for i, p in enumerate(model.parameters()):
                opt.state[p].update(saved["state"][i])
    for step in range(steps):
        with ttrace.trace(model, opt):
            one(10 + step)


main(train)
