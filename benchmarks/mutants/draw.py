"""Makes the mutant of a seed."""

import functools
import random

import models
from faults import Fault
from groups import GlooGroup
from kinds import FAMILIES, Kind
from mutant import Mutant
from setups import BLOCK, Setup, draw_setup
from torch import nn


@functools.cache
def outline(model: str) -> nn.Module:
    """A model to read names from."""
    return models.build(model, Fault(None, GlooGroup(1)), 0)


def _places(kind: Kind, model: nn.Module, rng: random.Random) -> list[str]:
    if kind.places == "model" or (kind.places == "parameters" and rng.random() < 0.4):
        return [""]
    if kind.places in ("parameter", "parameters"):
        return [name for name, _ in model.named_parameters()]
    if kind.places == "buffer":
        return [name for name, _ in model.named_buffers()]
    modules = [(n, m) for n, m in model.named_modules() if not isinstance(m, nn.ModuleList)]
    return [
        n for n, m in modules if kind.places == "module" or kind.name in getattr(m, "kinds", ())
    ]


def _right_modules(kind: Kind, place: str, model: nn.Module) -> set[str]:
    if kind.places in ("module", "part"):
        return {place}
    tensors = [place] if place else ["", *(name for name, _ in model.named_parameters())]
    return {name.rpartition(".")[0] for name in tensors}


def _can_act(kind: Kind, setup: Setup) -> bool:
    own = {getattr(module, "activation", None) for module in outline(setup.model).modules()}
    if kind.name == "activation" and kind.variant in own:
        return False
    return setup.steps.stop > 1 or not kind.needs_history


def _draw_kind(setup: Setup, rng: random.Random) -> tuple[str, Kind]:
    """A family, then a name, then a variant, so that a name's variants do not make it more common."""
    allowed = {f: [kind for kind in f(setup) if _can_act(kind, setup)] for f in FAMILIES}
    [family] = rng.choices(list(FAMILIES), [FAMILIES[f] * bool(allowed[f]) for f in FAMILIES])
    name = rng.choice(sorted({kind.name for kind in allowed[family]}))
    return family.__name__, rng.choice([kind for kind in allowed[family] if kind.name == name])


def draw_mutant(seed: int) -> Mutant:
    """A pure function of the seed."""
    rng, setup = random.Random(f"mutant {seed}"), draw_setup(seed // BLOCK)
    model = outline(setup.model)
    family, kind = _draw_kind(setup, rng)
    place = rng.choice(_places(kind, model, rng))
    # From a hundredth of what counts as large, up to 3.
    size = setup.large / 100 * (300 / setup.large) ** rng.random() if kind.sized else 0.0
    factor = (1 + size) ** rng.choice([1, -1])
    # Most faults begin with the window. The rest begin at its last step, or with training.
    starts = [setup.steps[0], setup.steps[-1], 0]
    first_step = max(rng.choices(starts, [60, 25, 15])[0], int(kind.needs_history))
    alone = setup.ranks > 1 and kind.one_rank and rng.random() < 0.2
    causes = {"unexplained", *kind.causes.split()}
    if alone:
        causes |= {"replicas-disagree", "localized"}
    if first_step > 0:
        causes.discard("initialization")
    return Mutant(
        seed=seed,
        setup=setup,
        family=family,
        kind=kind.name,
        variant=kind.variant,
        place=place,
        backward=kind.backward,
        size=size,
        factor=factor,
        first_step=first_step,
        rank=rng.randrange(2) if alone else None,
        right_modules=frozenset(_right_modules(kind, place, model)),
        true_causes=frozenset(causes),
    )
