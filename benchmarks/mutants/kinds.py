"""Every kind of fault, with the causes that are true of it.

The causes follow from how a fault is made, and must never be fitted to what ttrace answers.
"""

import dataclasses

from models import ACTIVATIONS
from setups import Setup


@dataclasses.dataclass(frozen=True)
class Kind:
    """`places` is one of:

    "module", any that is called; "part", one whose code has this fault; "parameter"; "parameters",
    one or all of them; "buffer"; "model", the whole.
    """

    name: str
    places: str
    causes: str = ""
    variant: str = ""
    sized: bool = False
    backward: bool = False
    needs_history: bool = False  # It can do nothing in step 0.
    one_rank: bool = True  # Whether it can be on one rank only.


def _in_modules(setup: Setup) -> list[Kind]:
    kinds = [
        Kind("output-scale", "module", "scale", sized=True),
        Kind("output-offset", "module", "offset", sized=True),
        Kind("output-noise", "module", sized=True),
        Kind("output-lost-token", "module", "localized zeros"),
        Kind("output-rolled", "module", "permuted"),
        Kind("output-swapped-tokens", "module", "permuted localized"),
        Kind("branch-scale", "part", "scale", sized=True),
        Kind("norm-eps", "part", sized=True),
        Kind("dropped-residual", "part", "structure"),
        *(Kind("activation", "part", "structure", name) for name in ACTIVATIONS),
    ]
    if setup.model == "gpt":
        kinds.append(Kind("shifted-mask", "part", "localized"))
        kinds.append(Kind("softmax-scale", "part", "scale", sized=True))
    return kinds


def forward(setup: Setup) -> list[Kind]:
    """Ops and constants."""
    bias = Kind("dropped-bias", "part", "offset never-ran structure")
    return _in_modules(setup) + [bias] * (setup.model != "deep")


def backward(setup: Setup) -> list[Kind]:
    """The same, behind a right forward pass."""
    kinds = [dataclasses.replace(kind, backward=True) for kind in _in_modules(setup)]
    return kinds if setup.optimizer else []


def gradients(setup: Setup) -> list[Kind]:
    """Of parameters."""
    kinds = [
        Kind("loss-scale", "model", "scale", sized=True),
        Kind("gradient-scale", "parameters", "scale", sized=True),
        Kind("gradient-offset", "parameter", "offset", sized=True),
        Kind("gradient-noise", "parameter", sized=True),
        Kind("gradient-rolled", "parameter", "permuted"),
        Kind("lost-gradient", "parameter", "zeros", "zeros"),
        Kind("lost-gradient", "parameter", "never-ran zeros", "none"),
        Kind("not-zeroed", "parameters", "stale", needs_history=True),
    ]
    if setup.layout == "accumulation":
        kinds.append(Kind("lost-microbatch", "parameters", "samples"))
    return kinds if setup.optimizer else []


def collectives(setup: Setup) -> list[Kind]:
    """Sums under tensor parallelism, and means under data parallelism."""

    def wrong(name: str, places: str, other: str, other_causes: str) -> list[Kind]:
        return [
            Kind(name, places, "missing-reduction", "dropped"),
            Kind(name, places, "extra-reduction scale", "doubled", one_rank=False),
            Kind(name, places, other_causes, other, one_rank=False),
            Kind(name, places, "", "max", one_rank=False),
        ]

    kinds = []
    if setup.layout == "tensor-parallel":
        kinds += wrong("forward-reduce", "part", "mean-for-sum", "scale")
        if setup.optimizer:
            kinds += wrong("backward-reduce", "part", "mean-for-sum", "scale")
        if setup.clips:  # Each rank clips by a norm of its own, which no sum of norms mends.
            causes = "missing-reduction replicas-disagree scale hyperparameter"
            kinds.append(Kind("norm-reduce", "model", causes, "dropped"))
    if setup.layout == "data-parallel":
        kinds += wrong("gradient-reduce", "parameters", "sum-for-mean", "extra-reduction scale")
        if setup.model == "conv":
            causes = "missing-reduction replicas-disagree"
            kinds.append(Kind("statistics-reduce", "part", causes, "dropped"))
    return kinds


# Adam's bias correction is a factor on the update.
_FORMULAS = {
    "AdamW": {"no-bias-correction": "scale", "eps-under-root": "", "decay-without-lr": ""},
    "SGD": {"no-momentum": "", "nesterov": ""},
    "RMSprop": {"no-root": ""},
    "Adamax": {"uncorrected-mean": "scale"},
}
_BETAS = {"SGD": ["momentum"], "RMSprop": ["momentum", "alpha"]}


def optimizer(setup: Setup) -> list[Kind]:
    """Settings and formulas. `scale` is true only if the fault is a factor on the update or state."""
    if setup.optimizer is None:
        return []
    setting = "hyperparameter update-rule"
    betas = _BETAS.get(setup.optimizer, ["beta1", "beta2"])
    kinds = [
        Kind("learning-rate", "parameters", f"{setting} scale", sized=True),
        Kind("sign", "parameters", f"{setting} scale"),
        *(Kind("beta", "parameters", setting, beta, sized=True) for beta in betas),
        Kind("decay", "parameters", setting, sized=True),
        Kind("no-decay", "parameters", setting),
        Kind("skipped-parameter", "parameter", "zeros never-ran update-rule"),
        Kind("update-scale", "parameters", "update-rule scale", sized=True),
        Kind("state-scale", "parameters", "update-rule scale", sized=True),
    ]
    for formula, causes in _FORMULAS[setup.optimizer].items():
        kinds.append(Kind("formula", "parameters", f"update-rule {causes}", formula))
    if setup.optimizer != "SGD":
        kinds.append(Kind("optimizer-eps", "parameters", setting, sized=True))
    if setup.optimizer.startswith("Adam"):
        for how in ("reset", "ahead"):
            kinds.append(
                Kind("step-count", "parameters", f"{setting} scale", how, needs_history=True)
            )
    if setup.clips:
        kinds.append(Kind("clip-limit", "model", "hyperparameter scale", sized=True))
        kinds.append(Kind("no-clipping", "model", "hyperparameter scale never-ran", one_rank=False))
    if setup.schedules:
        kinds += [Kind("scheduler", "model", f"{setting} scale", how) for how in ("stuck", "twice")]
    return kinds


def dtypes(setup: Setup) -> list[Kind]:
    """Values that pass through a coarser format than the one that they are kept in."""
    eight, sixteen = ["float8_e4m3fn", "float8_e5m2"], ["bfloat16", "float16"]
    computed = sixteen if setup.precision == "fp32" else eight
    stored = {"fp32": sixteen, "bf16": eight, "autocast": ["bfloat16", *eight]}[setup.precision]
    low = "low-precision"
    kinds = [Kind("output-coarse", "module", low, dtype) for dtype in computed]
    kinds += [Kind("buffer-coarse", "buffer", low, dtype) for dtype in stored]
    if setup.optimizer:
        kinds += [Kind("output-coarse", "module", low, dtype, backward=True) for dtype in computed]
        kinds += [Kind("gradient-coarse", "parameters", low, dtype) for dtype in stored]
        kinds += [Kind("state-coarse", "parameters", f"{low} update-rule", d) for d in stored]
    return kinds


def buffers(setup: Setup) -> list[Kind]:
    """Wrong values, and wrong running statistics."""
    kinds = [
        Kind("buffer-scale", "buffer", "scale initialization", sized=True),
        Kind("buffer-offset", "buffer", "offset initialization", sized=True),
        Kind("buffer-rolled", "buffer", "permuted initialization"),
    ]
    if setup.model == "conv" and setup.optimizer:
        kinds.append(Kind("frozen-buffer", "part", "stale never-ran"))
        kinds.append(Kind("buffer-momentum", "part", sized=True))
    return kinds


# How often each family is drawn, among those that a setup allows.
FAMILIES = {
    forward: 5,
    backward: 4,
    gradients: 3,
    collectives: 3,
    optimizer: 5,
    dtypes: 2,
    buffers: 1,
}
