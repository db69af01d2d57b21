"""Stand-ins in plain torch for the kernels of TransformerEngine's C extension.

The arguments are those of version 2.21. Like real kernels, they are hidden from op observers.
"""

import enum
import functools
import importlib.machinery
import sys
import types

import torch

DTYPES = {
    4: torch.float32,
    5: torch.half,
    6: torch.bfloat16,
    7: torch.float8_e4m3fn,
    8: torch.float8_e5m2,
}


class OpenEnum(type):
    """It has whatever member is asked for."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        cls.__members__[name] = member = cls(len(cls.__members__))
        setattr(cls, name, member)
        return member


class Extension(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"the kernel {name} has no stand-in")

        value = OpenEnum(name, (int,), {"__members__": {}}) if name[0].isupper() else missing
        setattr(self, name, value)
        return value


extension = sys.modules["transformer_engine_torch"] = Extension("transformer_engine_torch")
extension.__spec__ = importlib.machinery.ModuleSpec(extension.__name__, None)
extension.DType = enum.IntEnum(
    "DType",
    {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6, "kFloat8E4M3": 7}
    | {"kFloat8E5M2": 8, "kFloat8E8M0": 9, "kFloat4E2M1": 10, "kFloat8UE5M3": 11},
)
extension.FP8FwdTensors = enum.IntEnum(
    "Forward", [f"GEMM{i}_{n}" for i in (1, 2, 3) for n in ("INPUT", "WEIGHT", "OUTPUT")], start=0
)
extension.FP8BwdTensors = enum.IntEnum(
    "Backward", [f"GRAD_{n}{i}" for i in (1, 2, 3) for n in ("OUTPUT", "INPUT")], start=0
)
extension.FP8TensorMeta = type("FP8TensorMeta", (), {})
extension.get_cudnn_version = lambda: 91000
extension.get_cublasLt_version = lambda: 130000
extension.get_num_cublas_streams = lambda: 1
extension.is_non_tn_fp8_gemm_supported = lambda: True


def kernel(function):
    @functools.wraps(function)
    def hidden(*args, **kwargs):
        torch.autograd._enable_record_function(False)
        try:
            with torch.no_grad():
                return function(*args, **kwargs)
        finally:
            torch.autograd._enable_record_function(True)

    setattr(extension, function.__name__, hidden)
    return function


def as_float(tensor):
    if hasattr(tensor, "_scale_inv"):
        return tensor._data.view(DTYPES[int(tensor._fp8_dtype)]).float() * tensor._scale_inv
    return tensor.float()


def gemm_operand(tensor):
    """TransformerEngine's FP32 products always use TF32."""
    if getattr(tensor, "dtype", None) != torch.float32 or hasattr(tensor, "_scale_inv"):
        return as_float(tensor)
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@kernel
def dequantize(tensor, dtype):
    return as_float(tensor).to(DTYPES[int(dtype)])


@kernel
def quantize(x, quantizer, out=None, *_):
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor, Float8TensorStorage

    if quantizer is None:
        return x
    x = x.dequantize() if hasattr(x, "_scale_inv") else x
    fp8 = DTYPES[int(quantizer.dtype)]
    top = torch.finfo(fp8).max
    amax = x.float().abs().max() if x.numel() else torch.tensor(0.0)
    if type(quantizer).__name__ == "Float8Quantizer":  # Delayed scaling.
        scale = quantizer.scale.clone()
        quantizer.amax.copy_(quantizer.amax.maximum(amax))
    else:
        if getattr(quantizer, "with_amax_reduction", False):
            group = quantizer._canonicalized_amax_reduction_group()
            torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, group)
        scale = top / amax if amax > 0 else torch.tensor(1.0)
    data = (x.float() * scale).clamp(-top, top).to(fp8).view(torch.uint8)
    if out is not None:
        out._data.copy_(data)
        out._scale_inv.copy_(1 / scale)
        return out
    fields = {"data": data, "fp8_scale_inv": (1 / scale).reshape(1)}
    fields |= {"fp8_dtype": quantizer.dtype, "quantizer": quantizer}
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=x.dtype, **fields)
    return Float8Tensor(x.shape, x.dtype, **fields)


@kernel
def split_quantize(x, sizes, quantizers, *_, **__):
    return [quantize(*pair) for pair in zip(x.split(list(sizes)), quantizers, strict=True)]


@kernel
def bgrad_quantize(x, quantizer):
    return x.float().flatten(0, -2).sum(0).to(x.dtype), quantize(x, quantizer)


@kernel
def compute_amax(x, amax):
    amax.copy_(x.abs().max())


@kernel
def multi_tensor_compute_scale_and_scale_inv(_chunk, _flag, lists, top, *_):
    for amax, scale, inverse in zip(*lists, strict=True):
        scale.copy_(top / amax)
        inverse.copy_(1 / scale)


def product(a, transposes_a, b, transposes_b, out, dtype, bias, is_backward, accumulates):
    right, left = gemm_operand(a).flatten(0, -2), gemm_operand(b)
    right = right.t() if transposes_a else right
    result = left.flatten(0, -2).t() @ right if transposes_b else left @ right
    bias_gradient = None
    if bias is not None and is_backward:
        bias_gradient = left.flatten(0, -2).sum(0).to(bias.dtype)
    elif bias is not None:
        result = result + bias.float()
    if out is None:
        return result.to(a.dtype if dtype is None else DTYPES[int(dtype)]), bias_gradient
    return out.copy_(result.view_as(out) + (out if accumulates else 0)), bias_gradient


@kernel
def generic_gemm(a, transposes_a, b, transposes_b, out, quantizer, dtype, bias, *rest, **_):
    is_backward, accumulates = rest[3], rest[6]
    out, bias_gradient = product(
        a, transposes_a, b, transposes_b, out, dtype, bias, is_backward, accumulates
    )
    return quantize(out, quantizer), bias_gradient, None, None


@kernel
def te_general_grouped_gemm(a, transposes_a, b, transposes_b, outs, _dtype, sizes, biases, *rest):
    is_one_output, is_backward, accumulates = rest[1], rest[3], rest[6]
    for i, out in enumerate(outs[0].split(list(sizes)) if is_one_output else outs):
        bias = biases[i] if biases[i].numel() else None
        _, bias_gradient = product(
            a[i], transposes_a, b[i], transposes_b, out, None, bias, is_backward, accumulates
        )
        if bias_gradient is not None:
            bias.copy_(bias_gradient)
    return biases


def normalize(x, weight, bias, eps, quantizer, dtype, weight_offset, centers):
    mean = x.float().mean(-1, keepdim=True) * centers
    inverse_deviation = ((x.float() - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    y = (x.float() - mean) * inverse_deviation * (weight.float() + weight_offset)
    y = (y if bias is None else y + bias.float()).to(DTYPES[int(dtype)])
    return quantize(y, quantizer), mean.flatten() if centers else None, inverse_deviation.flatten()


def normalize_backward(gradient, x, mean, inverse_deviation, weight, weight_offset):
    gradient, rows = gradient.float().flatten(0, -2), x.float().flatten(0, -2)
    normal = (rows if mean is None else rows - mean[:, None]) * inverse_deviation[:, None]
    weighted = gradient * (weight.float() + weight_offset)
    result = weighted - normal * (weighted * normal).mean(-1, keepdim=True)
    if mean is not None:
        result = result - weighted.mean(-1, keepdim=True)
    return (
        (result * inverse_deviation[:, None]).to(x.dtype).view(x.shape),
        (gradient * normal).sum(0).to(weight.dtype),
        gradient.sum(0).to(weight.dtype),
    )


@kernel
def layernorm_fwd(x, weight, bias, eps, _out, quantizer, dtype, _margin, weight_offset):
    return normalize(x, weight, bias, eps, quantizer, dtype, weight_offset, centers=True)


@kernel
def rmsnorm_fwd(x, weight, eps, _out, quantizer, dtype, _margin, weight_offset):
    return normalize(x, weight, None, eps, quantizer, dtype, weight_offset, centers=False)


@kernel
def layernorm_bwd(gradient, x, mean, inverse_deviation, weight, _margin, weight_offset):
    return normalize_backward(gradient, x, mean, inverse_deviation, weight, weight_offset)


@kernel
def rmsnorm_bwd(gradient, x, inverse_deviation, weight, _margin, weight_offset):
    return normalize_backward(gradient, x, None, inverse_deviation, weight, weight_offset)[:2]


@kernel
def multi_tensor_l2norm(_chunk, _flag, lists, _per_tensor=False):
    norms = [tensor.float().norm() for tensor in lists[0]] or [torch.tensor(0.0)]
    return torch.stack(norms).norm().reshape(1), None


@kernel
def multi_tensor_scale(_chunk, _flag, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * scale)


extension.multi_tensor_scale_tensor = extension.multi_tensor_scale


def adam(gradient, weight, first, second, lr, beta1, beta2, eps, step, _mode, _corrects, decay):
    mean = beta1 * first.float() + (1 - beta1) * gradient.float()
    square = beta2 * second.float() + (1 - beta2) * gradient.float().square()
    first.copy_(mean)
    second.copy_(square)
    direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
    return weight - lr * (direction + decay * weight)


@kernel
def multi_tensor_adam(_chunk, _flag, lists, *settings):
    for gradient, weight, first, second, *master in zip(*lists, strict=True):
        stepped = adam(gradient, (master or [weight])[0].float(), first, second, *settings)
        for tensor in (weight, *master):
            tensor.copy_(stepped)


@kernel
def multi_tensor_adam_param_remainder(_chunk, _flag, lists, *settings):
    """The master is the BF16 weight's bits, followed by a signed remainder."""
    for gradient, weight, first, second, remainder in zip(*lists, strict=True):
        master = ((weight.view(torch.int16).int() << 16) + remainder.int()).view(torch.float32)
        bits = adam(gradient, master, first, second, *settings).view(torch.int32)
        remainder.copy_(bits.to(torch.int16))
        weight.view(torch.int16).copy_(((bits - remainder.int()) >> 16).to(torch.int16))


extension.__all__ = [name for name in vars(extension) if not name.startswith("_")]

# Apex's kernel, which Megatron's output layer uses for gradient-accumulation fusion.
apex = sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("apex")
apex.wgrad_gemm_accum_fp32 = lambda x, gradient, total: total.add_(gradient.float().t() @ x.float())
