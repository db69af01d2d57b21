"""The facts in the header of a step's file. docs/reference/format.md lists them."""

from collections.abc import Iterable
from typing import Any

from ttrace._capture.model import Model
from ttrace._capture.selection import Selection
from ttrace._errors import error
from ttrace._introspect import version_fact

_KNOWN_ROLES = {
    "axis": ["data", "tensor", "context", "expert", "pipeline"],
    "input": ["labels", "attention_mask", "positions"],
    "state": ["first_moment", "second_moment", "momentum"],
    "module": ["expert"],
    "type": ["dropout"],
    "weight": ["weight", "bias"],
    "buffer": ["scale", "statistic"],
}


def model_facts(run: Any, model: Model, selection: Selection) -> dict[str, str]:
    """What is known without running the model."""
    stages = enumerate(map(model.adapter.pipeline_stage, model.chunks))
    axes = ((p.name, model.adapter.replica_axis(p.tensor)) for p in model.parameters)
    return {
        "command": run.command,
        "steps": f"{run.steps.begin}:{run.steps.end}",
        **version_fact("ttrace", "ttrace-torch"),
        **selection.facts([s.name for s in model.submodules] + [p.name for p in model.parameters]),
        **{f"alias:{name}": first for name, first in model.aliases.items()},
        **{f"replicated:{name}": axis for name, axis in axes if axis is not None},
        **{f"stage:{chunk}": str(stage) for chunk, stage in stages if stage is not None},
        **model.adapter.facts(model.traced),
    }


def role_facts(
    model: Model, axes: Iterable[str], taps: set[str], inputs: set[str], state_keys: set[str]
) -> dict[str, str]:
    """What the names in the step's file mean."""
    modules = taps | {s.name for s in model.submodules} | {p.owner for p in model.parameters}
    names = {
        "axis": axes,
        "input": inputs,
        "state": state_keys,
        "module": modules,
        "type": {type(module).__name__ for module in model.traced.modules},
        "weight": {parameter.path for parameter in model.parameters},
        "buffer": {buffer.path for buffer in model.buffers},
    }
    facts, role_of = {"roles": "1"}, model.adapter.role
    for kind in names:
        for name in names[kind]:
            role = role_of(kind, name)
            if role and role not in _KNOWN_ROLES[kind]:
                raise error(
                    f"an adapter gives the {kind} '{name}' the unknown role '{role}'",
                    advice=f"return None or one of: {', '.join(_KNOWN_ROLES[kind])}",
                )
            # A module's role covers all that is inside it.
            if role and (kind != "module" or role != role_of(kind, name.rpartition(".")[0])):
                facts[f"role:{kind}:{name}"] = role
    return facts
