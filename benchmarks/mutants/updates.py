"""PyTorch's own optimizers and a scheduler, with the faults of their settings and formulas."""

from typing import Any

import torch
from faults import Fault
from setups import Setup
from torch import Tensor, nn

SETTINGS = {
    "AdamW": {"lr": 5e-3, "betas": (0.9, 0.95), "weight_decay": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "RMSprop": {"lr": 1e-3, "momentum": 0.5, "weight_decay": 0.001},
    "Adamax": {"lr": 5e-3, "weight_decay": 0.001},
}


class Updater:
    """One rank's optimizer. The parameter at a fault's place has a group of its own."""

    def __init__(self, setup: Setup, model: nn.Module, fault: Fault) -> None:
        self.fault = fault
        parameters = list(model.parameters())
        m = fault.mutant
        apart = m is not None and (m.family == "optimizer" or m.kind == "state-coarse")
        own = [p for p in parameters if apart and p is fault.target]
        others = [p for p in parameters if not (apart and p is fault.target)]
        groups = [{"params": group} for group in (others, own) if group]
        self.optimizer = getattr(torch.optim, setup.optimizer)(groups, **SETTINGS[setup.optimizer])
        self.scheduler = None
        if setup.schedules:
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        # An optimizer's own hooks run inside its `step`, as a wrong formula would.
        self.optimizer.register_step_pre_hook(self._before)
        self.optimizer.register_step_post_hook(self._after)
        self._starts: dict[Tensor, Tensor] = {}

    def change_settings(self) -> None:
        """Does so once, before the fault's first step."""
        fault, m, group = self.fault, self.fault.mutant, self.optimizer.param_groups[-1]
        if fault.begins("learning-rate"):
            group["lr"] *= m.factor
        elif fault.begins("sign"):
            group["maximize"] = True
        elif fault.begins("beta") and m.variant in group:
            group[m.variant] = 1 - min(1, (1 - group[m.variant]) * m.factor)
        elif fault.begins("beta"):
            betas, index = list(group["betas"]), m.variant == "beta2"
            betas[index] = 1 - (1 - betas[index]) * m.factor
            group["betas"] = tuple(betas)
        elif fault.begins("optimizer-eps"):
            group["eps"] += 0.01 * m.size
        elif fault.begins("decay"):
            group["weight_decay"] *= 1 + 10 * m.size
        elif fault.begins("no-decay"):
            group["weight_decay"] = 0.0
        elif fault.begins("step-count"):
            for parameter in group["params"]:
                count = self.optimizer.state[parameter]["step"]
                count.fill_(0 if m.variant == "reset" else count.item() + 1)
        elif fault.begins("skipped-parameter"):
            group["params"] = []

    def step(self) -> None:
        """Steps the optimizer, and then the scheduler."""
        self.optimizer.step()
        if self.scheduler is not None:
            wrong = self.fault.acts("scheduler")
            for _ in range({"stuck": 0, "twice": 2}[self.fault.mutant.variant] if wrong else 1):
                self.scheduler.step()

    def _before(self, *_: Any) -> None:
        if self.fault.acts("formula") or self.fault.acts("update-scale"):
            parameters = self.optimizer.param_groups[-1]["params"]
            self._starts = {p: p.detach().clone() for p in parameters}

    @torch.no_grad()
    def _after(self, *_: Any) -> None:
        fault, group = self.fault, self.optimizer.param_groups[-1]
        for parameter in group["params"]:
            state = self.optimizer.state[parameter]
            if fault.acts("formula"):
                start = self._starts[parameter]
                direction = _wrong_direction(fault.mutant.variant, parameter, start, state, group)
                parameter.copy_(start - group["lr"] * direction)
            elif fault.acts("update-scale"):
                parameter.copy_(self._starts[parameter].lerp(parameter, fault.mutant.factor))
            elif fault.acts("state-scale") or fault.acts("state-coarse"):
                for key in state.keys() - {"step"}:
                    state[key].copy_(fault.distort(state[key]))


def _wrong_direction(
    formula: str, parameter: Tensor, start: Tensor, state: dict[str, Tensor], group: dict[str, Any]
) -> Tensor:
    """What the learning rate multiplies, from the right state."""
    decay = group["weight_decay"] * start
    if formula == "no-momentum":
        return parameter.grad + decay
    if formula == "nesterov":
        return parameter.grad + decay + group["momentum"] * state["momentum_buffer"]
    if formula == "no-root":
        return (parameter.grad + decay) / (state["square_avg"] + 0.01)
    first, second = (1 - beta ** state["step"].item() for beta in group["betas"])
    if formula == "uncorrected-mean":
        return state["exp_avg"] / state["exp_inf"]
    mean, square, eps = state["exp_avg"] / first, state["exp_avg_sq"] / second, group["eps"]
    if formula == "no-bias-correction":
        return state["exp_avg"] / (state["exp_avg_sq"].sqrt() + eps) + decay
    if formula == "eps-under-root":
        return mean / (square + eps).sqrt() + decay
    if formula == "decay-without-lr":
        return mean / (square.sqrt() + eps) + decay / group["lr"]
    raise ValueError(f"{formula} is no formula")
