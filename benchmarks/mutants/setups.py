"""The configuration that a block of consecutive seeds shares, and with it one reference."""

import dataclasses
import random

BLOCK = 20
MODELS = ("gpt", "deep", "conv")
PRECISIONS = ("fp32", "bf16", "autocast")
OPTIMIZERS = ("AdamW", "AdamW", "AdamW", "SGD", "SGD", "RMSprop", "Adamax")
WINDOWS = (range(1), range(1), range(2), range(2), range(2), range(6, 8))


@dataclasses.dataclass(frozen=True)
class Setup:
    """`layout` is the candidate's. A run with no optimizer has only forward passes."""

    number: int
    model: str
    precision: str
    layout: str
    steps: range
    optimizer: str | None = None
    clips: bool = False
    schedules: bool = False

    @property
    def ranks(self) -> int:
        """Of the candidate."""
        return 2 if self.layout in ("data-parallel", "tensor-parallel") else 1

    @property
    def window(self) -> str:
        """The traced steps, as `--steps` takes them."""
        return f"{self.steps.start}:{self.steps.stop}"

    @property
    def large(self) -> float:
        """A relative change above this must not be a match."""
        return 0.001 if self.precision == "fp32" else 0.1

    def __str__(self) -> str:
        words = [self.model, self.precision, self.layout, self.optimizer or "forward-only"]
        words += ["clipping"] * self.clips + ["scheduler"] * self.schedules
        return " ".join([*words, self.window])


def draw_setup(number: int) -> Setup:
    """Any nine consecutive numbers have each model in each precision."""
    rng = random.Random(f"setup {number}")
    model, precision = MODELS[number % 3], PRECISIONS[number // 3 % 3]
    if rng.random() < 0.12:  # Of the layouts, only this one changes a forward pass's round-off.
        return Setup(number, model, precision, "tensor-parallel", range(rng.choice([1, 2])))
    layout = rng.choice(["accumulation", "data-parallel", "tensor-parallel"])
    steps, optimizer = rng.choice(WINDOWS), rng.choice(OPTIMIZERS)
    clips, schedules = rng.random() < 0.5, rng.random() < 0.5
    return Setup(number, model, precision, layout, steps, optimizer, clips, schedules)
