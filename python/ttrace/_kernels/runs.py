"""Runs a function or a module forward and backward, on inputs of its own."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import deterministic
from torch.utils._pytree import tree_flatten_with_path, tree_map_only, tree_unflatten

from ttrace._capture import tree
from ttrace._errors import error
from ttrace._kernels.float64 import InFloat64
from ttrace._kernels.parameters import add_leaves, pair

Results = dict[str, torch.Tensor]  # By a name for messages.
# No seed that a user draws inputs from: a norm's gradient along its own input is all round-off.
SEED = 0x7ACE5EED


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With its strides and its offset, which a kernel may get wrong."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = tensor.detach().as_strided((size,), (1,), 0).to(dtype, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """Inside it, torch fills what `empty` returns with NaN, or with the largest integer."""
    before = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=warns)
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


class Kernel:
    """One of the three that are run. Its input tensors keep their addresses from run to run."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Any,
        like: "Kernel | None" = None,
        *,
        exact: bool = False,
    ) -> None:
        """Its results get the names of `like`'s, which must run first."""
        self._exact, self._like = exact, like
        self._paths: list[str] = []
        self._written: list[str] = []  # The buffers that it changes.
        self._function = function
        if exact and isinstance(function, nn.Module):
            self._function = copy.deepcopy(function).double()
        arguments = inputs if isinstance(inputs, (tuple, list, dict)) else (inputs,)
        leaves, self._structure = tree_flatten_with_path(arguments)
        self._leaves = [leaf for _, leaf in leaves]
        self.given: Results = {}
        self.inputs: Results = {}
        for place, (path, leaf) in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                name = "input " + ".".join(str(key).strip("[].'") for key in path)
                if leaf.layout != torch.strided:
                    raise error(f"{name} is sparse", advice="make it inside the two functions")
                dtype = torch.float64 if exact and leaf.is_floating_point() else leaf.dtype
                self.given[name] = leaf
                self.inputs[name] = self._leaves[place] = _copy(leaf, dtype)
        module = self._function if isinstance(self._function, nn.Module) else nn.Module()
        self._buffers = {n.replace("_orig_mod.", ""): b for n, b in module.named_buffers()}
        self.parameters: Results = {
            name.replace("_orig_mod.", ""): parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }

    def run(self, values: Results, wanted: list[str] | None) -> Results:
        """The outputs, the inputs that it wrote to, and the gradients of the `wanted` inputs and of
        the parameters. Without `wanted`, there is no backward pass."""
        for name, tensor in self.inputs.items():
            tensor.requires_grad_(False)
            if not torch.equal(tensor, values[name].to(tensor.dtype)):
                tensor.copy_(values[name].detach())
            tensor.requires_grad_(name in (wanted or ()))
        before = {name: buffer.clone() for name, buffer in self._buffers.items()}
        devices = {t.device for t in self.inputs.values() if t.device.type == "cuda"}
        try:
            with torch.random.fork_rng(devices), torch.set_grad_enabled(wanted is not None):
                results = self._run(values, wanted)
            self._written = [n for n, b in self._buffers.items() if not torch.equal(b, before[n])]
            written = [name for name in (self._like or self)._written if name in self._buffers]
            return results | {f"buffer {name}": self._buffers[name].clone() for name in written}
        finally:
            for name, buffer in self._buffers.items():
                buffer.data.copy_(before[name])

    def _run(self, values: Results, wanted: list[str] | None) -> Results:
        # A view of a leaf may not be written to, so a kernel that writes gets the same memory anew.
        leaves = [
            _Alias.apply(x) if getattr(x, "requires_grad", False) else x for x in self._leaves
        ]
        arguments: Any = tree_unflatten(leaves, self._structure)
        with InFloat64() if self._exact else contextlib.nullcontext():
            by_name = isinstance(arguments, dict)
            returned = self._function(**arguments) if by_name else self._function(*arguments)
        outputs = self._outputs(returned)
        results = {name: tensor.detach().clone() for name, tensor in outputs.items()}
        if wanted is not None:
            add_leaves(self.parameters, outputs.values(), but=self.inputs.values())
            like = (self._like or self).parameters
            sources = {n: self.inputs[n] for n in wanted} | pair(like, self.parameters)
            results |= self._gradients(outputs, sources)
        for name, tensor in self.inputs.items():
            if not torch.allclose(tensor, values[name].to(tensor.dtype), 0, 0, equal_nan=True):
                results[f"{name} after the call"] = tensor.detach().clone()
        return results

    def _outputs(self, returned: Any) -> Results:
        """Those with the same keys are paired by key, and others in order."""
        returned = tree_map_only(float, lambda x: torch.tensor(x, dtype=torch.float64), returned)
        found = dict(tree.tensors(tree_map_only(int, torch.tensor, returned)))
        same_keys = self._like is not None and set(self._like._paths) == set(found)
        self._paths = self._like._paths if self._like and same_keys else list(found)
        return {
            f"output {place}" if len(found) > 1 else "output": found[path]
            for place, path in enumerate(self._paths)
        }

    def _gradients(self, outputs: Results, sources: Results) -> Results:
        ends, cotangents = [], []
        for place, output in enumerate(outputs.values()):
            if output.requires_grad:
                # These are the same numbers in every dtype.
                generator = torch.Generator().manual_seed(SEED + place)
                drawn = torch.randn(output.shape, generator=generator, dtype=torch.float32)
                ends.append(output)
                cotangents.append(drawn.bfloat16().to(output))
        if not ends or not sources:
            return {}
        given = [cotangent.clone() for cotangent in cotangents]
        gradients = torch.autograd.grad(ends, list(sources.values()), given, allow_unused=True)
        results = {
            f"gradient of {name}": gradient.to_dense()
            for name, gradient in zip(sources, gradients, strict=True)
            if gradient is not None
        }
        for before, after in zip(cotangents, given, strict=True):
            if not torch.equal(before, after):
                results["incoming gradient after the call"] = after
        return results


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.data

    @staticmethod
    def backward(_context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]
