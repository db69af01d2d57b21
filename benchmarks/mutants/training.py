"""One rank's training loop, which the jobs and the oracle share. It knows nothing of ttrace."""

import models
import torch
from faults import TYPICAL_GRADIENT, Fault
from groups import Group
from mutant import Mutant
from setups import Setup
from torch import Tensor
from updates import Updater

MAX_NORM = 0.25  # Below the models' gradient norms, so that clipping acts.


class Trainer:
    """The reference if its layout is "single". `exact` runs the same start and data in float64."""

    def __init__(
        self, setup: Setup, mutant: Mutant | None, group: Group, exact: bool = False
    ) -> None:
        self.setup, self.rank = setup, group.rank
        self.fault = Fault(mutant, group)
        self.stored = torch.bfloat16 if setup.precision == "bf16" else torch.float32
        self.dtype = torch.float64 if exact else self.stored
        self.wide = torch.float64 if exact else torch.float32
        self.autocast = setup.precision == "autocast" and not exact
        self.model = models.build(setup.model, self.fault, setup.number)
        self.model.to(self.stored).to(self.dtype).train(setup.optimizer is not None)
        is_cut = setup.layout == "tensor-parallel"
        self.halves = models.cut(self.model, self.rank) if is_cut else set()
        self.parameters = list(self.model.parameters())
        self.fault.attach(self.model)
        self.updater = Updater(setup, self.model, self.fault) if setup.optimizer else None
        self.data = torch.Generator().manual_seed(setup.number + 1)
        self.microbatches: list[tuple[Tensor, Tensor]] = []

    def prepare(self, step: int) -> None:
        """What comes before a traced block: the data, and faults that change something once."""
        fault = self.fault
        fault.step = step
        inputs, labels = models.batch(self.setup.model, self.data)
        if inputs.is_floating_point():
            inputs = inputs.to(self.stored).to(self.dtype)
        parts = 2 if self.setup.layout in ("accumulation", "data-parallel") else 1
        self.microbatches = list(zip(inputs.chunk(parts), labels.chunk(parts), strict=True))
        if self.setup.layout == "data-parallel":
            self.microbatches = [self.microbatches[self.rank]]
        if any(fault.begins(f"buffer-{how}") for how in ("scale", "offset", "rolled")):
            fault.target.copy_(fault.distort(fault.target))
        if fault.acts("buffer-coarse"):
            fault.target.copy_(fault.distort(fault.target))
        if self.updater is not None:
            self.updater.change_settings()

    def step(self) -> None:
        """What a traced block holds."""
        if self.updater is None:
            with torch.no_grad():
                self._loss(*self.microbatches[0])
            return
        self.compute_gradients()
        if self.setup.clips and not self.fault.acts("no-clipping"):
            self._clip()
        self.updater.step()
        if isinstance(self.model, models.ConvNet):
            self.model.centre.update(self.setup.layout == "data-parallel")

    def compute_gradients(self) -> None:
        """The forward and backward passes, and the reduction."""
        self._accumulate()
        self._finish_gradients()

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            logits = self.model(inputs).to(self.wide)
        classes_second = logits if self.setup.model == "conv" else logits.transpose(1, 2)
        return torch.nn.functional.cross_entropy(classes_second, labels)

    def _accumulate(self) -> None:
        fault = self.fault
        for index, microbatch in enumerate(self.microbatches):
            for parameter in self.parameters:
                if index == 0 and not fault.acts("not-zeroed", parameter):
                    parameter.grad = None
                if index == 1 and fault.acts("lost-microbatch", parameter):
                    parameter.grad = None
            loss = self._loss(*microbatch) / len(self.microbatches)
            (loss * fault.mutant.factor if fault.acts("loss-scale") else loss).backward()

    def _finish_gradients(self) -> None:
        fault = self.fault
        for p in self.parameters:
            if self.setup.layout == "data-parallel":
                local = torch.zeros_like(p) if p.grad is None else p.grad
                p.grad = fault.reduce(local, "gradient-reduce", p, mean=True)
            if fault.acts("lost-gradient", p):
                p.grad = torch.zeros_like(p) if fault.mutant.variant == "zeros" else None
            for how in ("scale", "offset", "noise", "rolled", "coarse"):
                if fault.acts(f"gradient-{how}", p):
                    p.grad = fault.distort(p.grad, TYPICAL_GRADIENT)

    def _clip(self) -> None:
        fault = self.fault
        whole, halves = torch.zeros(2, 1, dtype=self.wide)
        for p in self.parameters:
            if p.grad is not None:
                (halves if p in self.halves else whole).add_(p.grad.to(self.wide).square().sum())
        if self.halves:
            halves = fault.reduce(halves, "norm-reduce", None)
        limit = MAX_NORM * (fault.mutant.factor if fault.acts("clip-limit") else 1)
        torch.nn.utils.clip_grads_with_norm_(self.parameters, limit, (whole + halves).sqrt()[0])
