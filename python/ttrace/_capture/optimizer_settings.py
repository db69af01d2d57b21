"""The settings that an optimizer uses for each parameter, as facts. docs/reference/format.md lists them."""

from collections.abc import Mapping
from typing import Any

import torch

from ttrace.adapters import OptimizerShard

# Other keys of a parameter group may differ between correct runs, as `foreach` does.
_HYPERPARAMETERS = """
    lr eps weight_decay decoupled_weight_decay betas beta1 beta2 bias_correction amsgrad maximize
    momentum dampening nesterov alpha rho centered lr_decay momentum_decay beta2_decay decay_rate
    clip_threshold ns_steps ns_coefficients max_grad_norm
"""


def _numbers(source: Mapping[str, Any], keys: str) -> dict[str, float]:
    """A tuple's items are numbered: `betas` gives `beta1` and `beta2`."""
    found = {}
    for key in keys.split():
        value = source.get(key)
        items = {key: value}
        if isinstance(value, (tuple, list)):
            stem = "beta" if key == "betas" else key
            items = {f"{stem}{i}": item for i, item in enumerate(value, 1)}
        for name, item in items.items():
            is_scalar = isinstance(item, torch.Tensor) and item.numel() == 1
            if is_scalar or isinstance(item, (int, float)):
                found[name] = float(item)  # type: ignore[arg-type]
    return found


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class SettingsInForce:
    """Follows one parameter's settings through a block. Make it just before the optimizer steps."""

    def __init__(
        self, shard: OptimizerShard, max_grad_norm: float | None, *, by_hand: bool = False
    ) -> None:
        """`max_grad_norm` is what the script has clipped the gradient to, if it has. A master that
        the script keeps `by_hand` is not stored, and nor is its state."""
        self._shard = shard
        self._values: dict[str, Any] = {**_numbers(shard.settings(), _HYPERPARAMETERS)}
        if by_hand:
            self._values["master_by_hand"] = 1
            self._values["master.dtype"] = _dtype_name(shard.master)
        if "max_grad_norm" in self._values:
            self._values["clips_in_step"] = 1
        self.note_clipping(max_grad_norm)

    def note_clipping(self, max_grad_norm: float | None) -> None:
        """A closure clips only once the step has begun."""
        if max_grad_norm is not None:
            self._values.setdefault("max_grad_norm", max_grad_norm)

    @property
    def learns(self) -> bool:
        return self._values.get("lr") != 0

    def after_step(self) -> None:
        """Adds the step count, and the dtypes of the state that is not stored."""
        state = self._shard.state()
        self._values |= _numbers(self._shard.settings(), "step") | _numbers(state, "step")
        for key, value in state.items():
            if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                continue
            stored = (
                value.shape == self._shard.master.shape and "master_by_hand" not in self._values
            )
            if not stored and str(key).isidentifier():
                self._values[f"{key}.dtype"] = _dtype_name(value)

    def text(self) -> str:
        """At the end of the block, by when a scheduler may have set the next learning rate."""
        left = {f"next_{key}": lr for key, lr in _numbers(self._shard.settings(), "lr").items()}
        return " ".join(f"{key}={value}" for key, value in (self._values | left).items())


def settings_facts(by_parameter: Mapping[str, SettingsInForce]) -> dict[str, str]:
    """Parameters with the same settings form a group."""
    groups: dict[str, int] = {}
    facts = {
        f"group:{name}": str(groups.setdefault(settings.text(), len(groups)))
        for name, settings in by_parameter.items()
    }
    return facts | {f"settings:{group}": text for text, group in groups.items()} | {"settings": "1"}
