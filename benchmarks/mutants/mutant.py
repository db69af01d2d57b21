"""What a mutant is: one fault, and what a right report would say of it."""

import dataclasses

from setups import Setup


@dataclasses.dataclass(frozen=True)
class Mutant:
    """Each kind of fault reads only those of `size`, `factor` and `variant` that it needs."""

    seed: int
    setup: Setup
    family: str
    kind: str
    variant: str
    place: str  # The name of a module, a parameter or a buffer. "" is the whole model.
    backward: bool  # Whether a fault in a module spares the forward pass.
    size: float
    factor: float  # 1 + size, or its inverse.
    first_step: int
    rank: int | None  # None for all of them.
    right_modules: frozenset[str]
    true_causes: frozenset[str]

    def __str__(self) -> str:
        text = f"{self.family}: {self.kind}"
        text += f" ({self.variant})" if self.variant else ""
        text += f" in {self.place or 'the whole model'}"
        text += ", backward" if self.backward and self.family != "backward" else ""
        text += f", size {self.size:.2g}" if self.size else ""
        text += f", from step {self.first_step}" if self.first_step else ""
        text += ", from before the window" if self.first_step < self.setup.steps.start else ""
        return text + ("" if self.rank is None else f", on rank {self.rank}")
