"""Compiled modules. A hook inside one would split its graph, so it is traced from outside."""

import contextlib
import inspect
import sys
import types
from collections.abc import Container
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ttrace._capture.dropout_rates import dropout_rates
from ttrace._capture.model import Model, Submodule
from ttrace._introspect import stack_frames

_EVAL_FRAME = "torch._dynamo.eval_frame"


def _is_compiled(function: Any) -> bool:
    disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not disabled


def _is_cuda_graph(module: nn.Module) -> bool:
    return getattr(module.forward, "__qualname__", "").startswith("make_graphed_callables")


def border_of(at: Submodule) -> nn.Module | None:
    """The module itself or the outermost of its wrappers, if that runs compiled."""
    for module in (*at.wrappers, at.module):
        in_place = module._compiled_call_impl is not None
        wraps = "_orig_mod" in module._modules
        if in_place or wraps or _is_compiled(module.forward) or _is_cuda_graph(module):
            return module
    return None


def is_within(name: str, outer: str) -> bool:
    """Whether a module is `outer`, or lies inside it."""
    return not outer or f"{name}.".startswith(f"{outer}.")


def _outermost(submodules: list[Submodule]) -> list[Submodule]:
    found: list[Submodule] = []
    for at in submodules:  # Parents come just before their children.
        if not found or found[-1].chunk != at.chunk or not is_within(at.name, found[-1].name):
            found.append(at)
    return found


class CompiledRegions:
    """Lives for one block."""

    def __init__(self, model: Model, run: Any, undo: contextlib.ExitStack) -> None:
        self._model = model
        self._reason = "exact" if run.exact else "eager"
        self._uncompiled: dict[str, str] = {}
        regions = self._find()
        # Twins, jitter and substitutes need every op or module.
        self._eager = run.exact or run.jittered or run.isolated
        if regions and self._eager:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._uncompiled = {at.name: self._reason for at in regions}
        split = (
            []
            if self._eager
            else [
                at
                for at in regions
                if at.name in run.split_compiled and not _is_cuda_graph(at.module)
            ]
        )
        for at in split:
            self._compile_by_layer(at, undo)
        self.regions = [] if self._eager else self._find({at.name for at in split})

    def _find(self, but: Container[str] = ()) -> list[Submodule]:
        submodules = (at for at in self._model.submodules if at.name not in but)
        return _outermost([at for at in submodules if border_of(at) is not None])

    def inside(self, region: Submodule) -> list[Submodule]:
        """The modules in a region, without itself."""
        return [
            at
            for at in self._model.submodules
            if at is not region and at.chunk == region.chunk and is_within(at.name, region.name)
        ]

    def _compile_by_layer(self, region: Submodule, undo: contextlib.ExitStack) -> None:
        """Runs the region eagerly, and compiles each layer, and each module beside those, alike."""
        border: Any = border_of(region)
        if "_orig_mod" in border._modules:
            compile_alike, name, eager = border.dynamo_ctx, "forward", border._orig_mod
        else:
            name = "forward" if border._compiled_call_impl is None else "_compiled_call_impl"
            compiled = getattr(border, name)
            compile_alike = inspect.getclosurevars(compiled).nonlocals["self"]
            eager = compiled._torchdynamo_orig_callable
            eager = types.MethodType(eager, border) if inspect.ismethod(compiled) else eager
        undo.enter_context(patch.dict(vars(border), {name: eager}))
        inside = self.inside(region)
        layers = [at for at in inside if at.name.rpartition(".")[2].isdigit()]
        holders = {
            at.name
            for at in inside
            for layer in _outermost(layers)
            if at is not layer and is_within(layer.name, at.name)
        }
        from torch._dynamo import config, external_utils

        # All pieces share the code of one wrapper, and so its limit.
        undo.enter_context(config.patch(recompile_limit=config.accumulated_recompile_limit))
        for at in _outermost([at for at in inside if at.name not in holders]):
            forward = compile_alike(external_utils.wrap_inline(at.module.forward))
            undo.enter_context(patch.object(at.module, "forward", forward))

    def note_call(self, at: Submodule) -> None:
        """A hook has run. If compiled code called it, that code's graph was split for it."""
        if _EVAL_FRAME not in sys.modules or self._uncompiled:
            return
        context = sys.modules[_EVAL_FRAME].OptimizeContext
        for module, frame in stack_frames():
            if module == _EVAL_FRAME and isinstance(frame.f_locals.get("self"), context):
                self._uncompiled[at.name] = self._reason if self._eager else "function"

    def facts(self) -> dict[str, str]:
        """At the end of the block."""
        facts = {f"uncompiled:{name}": reason for name, reason in self._uncompiled.items()}
        for region in self.regions:
            is_graph = _is_cuda_graph(region.module)
            facts[f"compiled:{region.name}"] = "cuda_graph" if is_graph else "1"
            modules = [at.module for at in (region, *self.inside(region))]
            if not is_graph and not _runs_graphs([*region.wrappers, *modules]):
                facts[f"uncompiled:{region.name}"] = "eager"
            if any(module.training and any(dropout_rates(module)) for module in modules):
                facts["dropout"] = region.name or "<model>"
        return facts


def _runs_graphs(modules: list[Any]) -> bool:
    """Whether Dynamo holds compiled code for one of them, or for the wrapper of torch's own."""
    frames = torch._dynamo.eval_frame
    functions = [torch._dynamo.external_utils.wrap_inline(print), torch.nn.Module._call_impl]
    for module in modules:
        functions += [module.forward, inspect.unwrap(module.forward)]
    codes = {function.__code__ for function in functions if hasattr(function, "__code__")}
    forced = frames._stance.stance == "force_eager"
    return not forced and any(map(frames._debug_get_cache_entry_list, codes))
