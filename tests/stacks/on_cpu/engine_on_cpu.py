"""Runs TransformerEngine's real Python on a CPU, over stand-in kernels. Import this first."""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import types
from unittest import mock

os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0", TORCH_COMPILE_DISABLE="1")
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0", NVTE_UNFUSED_ATTN="1")
os.environ.update(NVTE_UNFUSED_FP8_UPDATE="1")

import engine_kernels  # noqa: F401
import torch._dynamo  # These must not see the fake Triton.
import torch.distributed.fsdp
import torch.distributed.tensor

ABSENT = ("triton", "onnx", "onnxscript")
NEED_THEM = ("pytorch.triton.", "common.triton.", "pytorch.onnx_ext")


class FakeModules:
    """For what TransformerEngine imports, and does not use here."""

    def find_spec(self, name, path=None, target=None):
        own = name.removeprefix("transformer_engine.")
        if name.partition(".")[0] in ABSENT or own.startswith(NEED_THEM):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __name__=spec.name, __version__="3.0.0")

    def exec_module(self, module):
        pass


def engine_asks():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("transformer_engine")


is_available, is_cuda = torch.cuda.is_available, torch.Tensor.is_cuda
torch.cuda.is_available = lambda: engine_asks() or is_available()
torch.Tensor.is_cuda = property(lambda tensor: engine_asks() or is_cuda.__get__(tensor))
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=10, minor=0)
torch.cuda.get_device_capability = lambda *_: (10, 0)  # Its FP8 products need no transposes.
torch.cuda.current_device = lambda: torch.device("cpu")
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None

# The package's own __init__ would look for its C libraries.
engine = importlib.util.module_from_spec(importlib.util.find_spec("transformer_engine"))
sys.modules["transformer_engine"] = engine
engine.__version__ = importlib.metadata.version("transformer-engine")
importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
with mock.patch.object(sys, "meta_path", [FakeModules(), *sys.meta_path]):
    importlib.import_module("transformer_engine.pytorch")

ON_CPU = {
    "canonicalize_device": lambda device: torch.device("cpu"),
    "devices_match": lambda a, b: True,
    "get_cublas_workspace": lambda _, __, grouped: [torch.empty(1)] if grouped else torch.empty(1),
    "_set_cuda_rng_state": lambda state, *args, **kwargs: torch.set_rng_state(state),
    "_get_cuda_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    "get_dummy_wgrad": lambda shape, dtype, *args, **kwargs: torch.zeros(shape, dtype=dtype),
    "set_jit_fusion_options": lambda: None,
}
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ABSENT:
        del sys.modules[name]
    elif name.startswith("transformer_engine.") and not isinstance(module, mock.Mock):
        vars(module).update({key: ON_CPU[key] for key in ON_CPU.keys() & vars(module).keys()})

softmax = engine.pytorch.attention.dot_product_attention.softmax
softmax.FusedScaleMaskSoftmax.is_kernel_available = lambda *args, **kwargs: False
