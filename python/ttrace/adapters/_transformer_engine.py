"""TransformerEngine's layers, alone or in Megatron-Core. This file imports neither."""

import re
import sys
from typing import Any

import torch
from torch import nn

from ttrace._introspect import is_instance, version_fact
from ttrace.adapters._base import Adapter, LocalTensor, TracedModel

_ENGINE = "transformer_engine.pytorch"

# In Megatron's layers, it folds each norm into the linear that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}


class TransformerEngineAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return _ENGINE in sys.modules

    def has_fused_norm(self, module: nn.Module) -> bool:
        linears = (module, module._modules.get("linear_qkv"), module._modules.get("linear_fc1"))
        fused = any(is_instance(linear, _ENGINE, "LayerNormLinear") for linear in linears)
        return fused or super().has_fused_norm(module)

    def parameter_name(self, module_name: str, name: str, chunk: nn.Module) -> tuple[str, str]:
        """As Megatron's own layers have them."""
        fused = re.fullmatch(rf"(.*\.\d+)\.({'|'.join(_FUSED_NORMS)})", module_name)
        if fused and name.startswith("layer_norm_"):
            return f"{fused[1]}.{_FUSED_NORMS[fused[2]]}", name.removeprefix("layer_norm_")
        # A grouped linear numbers its experts from 0 on each rank.
        grouped = re.fullmatch(
            r"(.*\.experts)\.(linear_fc\d)\.(weight|bias)(\d+)", f"{module_name}.{name}"
        )
        if grouped and (layer := _first_moe_layer(chunk)) is not None:
            expert = layer.local_expert_indices[int(grouped[4])]
            return f"{grouped[1]}.local_experts.{expert}.{grouped[2]}", grouped[3]
        return super().parameter_name(module_name, name, chunk)

    def local_tensor(self, tensor: Any) -> LocalTensor:
        if is_instance(tensor, _ENGINE, "QuantizedTensor"):
            with torch.no_grad():
                return LocalTensor(tensor.dequantize())
        return super().local_tensor(tensor)

    def facts(self, model: TracedModel) -> dict[str, str]:
        facts = super().facts(model) | version_fact("transformer_engine", "transformer-engine")
        layers = [
            m
            for m in model.modules
            if is_instance(m, f"{_ENGINE}.module.base", "TransformerEngineBaseModule")
        ]
        # Its kernels are no ops, so neither their casts nor their FP32 products can be observed.
        if any(getattr(layer, "activation_dtype", None) == torch.float32 for layer in layers):
            facts["arithmetic:tensorfloat32"] = "1"
        if any(layer.fp8 for layer in layers):
            facts |= {"cast:float8_e4m3fn": "fp8", "fp8_calls": "inf"}
        return facts


def _first_moe_layer(chunk: nn.Module) -> Any:
    """All of a rank's layers hold the same experts."""
    return next((m for m in chunk.modules() if hasattr(m, "local_expert_indices")), None)
