"""Three tiny models, each a stack of residual layers that can be cut over two ranks."""

import torch
from faults import Fault, Through
from torch import Tensor, nn
from torch.nn import functional

VOCAB, TOKENS, WIDTH, HEAD_WIDTH = 48, 12, 32, 8
CLASSES, PIXELS, CHANNELS = 10, 6, 12
BATCH, EPS, MOMENTUM = 8, 1e-5, 0.1
ACTIVATIONS = {
    "relu": functional.relu,
    "leaky-relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "tanh-gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


class Part(nn.Module):
    """A module whose own code can hold the faults in `kinds`."""

    kinds: tuple[str, ...] = ()

    def __init__(self, fault: Fault) -> None:
        super().__init__()
        self.fault = fault

    def activate(self, x: Tensor, name: str) -> Tensor:
        """The named activation, or the mutant's."""
        fault = self.fault
        return fault.vary(
            "activation",
            self,
            lambda wrong: ACTIVATIONS[fault.mutant.variant if wrong else name](x),
        )


class Dense(Part):
    """A linear layer, or a 3x3 convolution. Tensor parallelism cuts each of `fused` parts on `cut`."""

    def __init__(
        self,
        fault: Fault,
        inputs: int,
        outputs: int,
        cut: int | None = None,
        fused: int = 1,
        bias: bool = False,
        conv: bool = False,
    ) -> None:
        super().__init__(fault)
        self.cut, self.fused = cut, fused
        self.kinds = ("dropped-bias",) if bias else ()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *[3, 3] * conv))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.fault.acts("dropped-bias", self) else self.bias
        if self.weight.dim() == 4:
            return functional.conv2d(x, self.weight, bias, padding=1)
        return functional.linear(x, self.weight, bias)


class Norm(Part):
    """LayerNorm, RMSNorm or GroupNorm."""

    def __init__(self, fault: Fault, style: str, width: int) -> None:
        super().__init__(fault)
        self.style = style
        self.kinds = ("norm-eps",) if style == "rms" else ("norm-eps", "dropped-bias")
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = None if style == "rms" else nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        bias = None if self.fault.acts("dropped-bias", self) else self.bias

        def normed(wrong: bool) -> Tensor:
            eps = EPS + self.fault.mutant.size if wrong else EPS
            if self.style == "rms":
                return functional.rms_norm(x, self.weight.shape, self.weight, eps)
            if self.style == "layer":
                return functional.layer_norm(x, self.weight.shape, self.weight, bias, eps)
            return functional.group_norm(x, 3, self.weight, bias, eps)

        return self.fault.vary("norm-eps", self, normed)


class Activation(Part):
    """A nonlinearity as a module."""

    kinds = ("activation",)

    def __init__(self, fault: Fault, name: str) -> None:
        super().__init__(fault)
        self.activation = name

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(x, self.activation)


class GatedMlp(Part):
    """SwiGLU, with the gate and the value from one weight."""

    kinds = ("activation",)
    activation = "silu"

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.up = Dense(fault, WIDTH, 4 * WIDTH, cut=0, fused=2)
        self.down = Dense(fault, 2 * WIDTH, WIDTH, cut=1)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, -1)
        return self.down(self.activate(gate, self.activation) * value)


class Mlp(nn.Module):
    """Two linear layers or convolutions around an activation."""

    def __init__(self, fault: Fault, width: int, activation: str, conv: bool = False) -> None:
        super().__init__()
        self.up = Dense(fault, width, 2 * width, cut=0, bias=True, conv=conv)
        self.act = Activation(fault, activation)
        self.down = Dense(fault, 2 * width, width, cut=1, conv=conv)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


class Attention(Part):
    """Causal, over as many heads as this rank has."""

    kinds = ("shifted-mask", "softmax-scale")

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.qkv = Dense(fault, WIDTH, 3 * WIDTH, cut=0, fused=3, bias=True)
        self.projection = Dense(fault, WIDTH, WIDTH, cut=1)

    def forward(self, x: Tensor) -> Tensor:
        fault, thirds = self.fault, self.qkv(x).chunk(3, -1)
        heads = [t.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for t in thirds]

        def attend(shift: int, factor: float) -> Tensor:
            mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(shift)
            scale = factor * HEAD_WIDTH**-0.5
            return functional.scaled_dot_product_attention(*heads, mask, scale=scale)

        if fault.acts("shifted-mask", self):
            mixed = fault.vary("shifted-mask", self, lambda wrong: attend(int(wrong), 1))
        else:
            mixed = fault.vary(
                "softmax-scale", self, lambda wrong: attend(0, fault.mutant.factor if wrong else 1)
            )
        return self.projection(mixed.transpose(1, 2).flatten(2))


class Layer(Part):
    """A residual branch. Its own code holds both all-reduces of tensor parallelism."""

    kinds = ("dropped-residual", "branch-scale", "forward-reduce", "backward-reduce")

    def __init__(self, fault: Fault, norm: nn.Module, body: nn.Module) -> None:
        super().__init__(fault)
        self.norm, self.body = norm, body
        self.is_cut = False

    def forward(self, x: Tensor) -> Tensor:
        fault, y = self.fault, self.norm(x)
        if self.is_cut:
            y = Through.apply(y, torch.clone, lambda g: fault.reduce(g, "backward-reduce", self))
        y = self.body(y)
        if self.is_cut:
            y = Through.apply(y, lambda y: fault.reduce(y, "forward-reduce", self), torch.clone)
        branch = fault.vary("branch-scale", self, lambda bad: y * fault.mutant.factor if bad else y)
        return fault.vary(
            "dropped-residual", self, lambda bad: branch.to(x.dtype).clone() if bad else x + branch
        )


class Positions(nn.Module):
    """Adds a fixed table, which is a buffer."""

    def __init__(self) -> None:
        super().__init__()
        angles = torch.outer(torch.arange(1.0, TOKENS + 1), 0.8 ** torch.arange(WIDTH))
        self.register_buffer("table", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


class Centre(Part):
    """Subtracts a running mean, which moves once per step so that every layout has the same."""

    kinds = ("frozen-buffer", "buffer-momentum", "statistics-reduce")

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.register_buffer("mean", torch.linspace(-0.2, 0.3, CHANNELS))
        self.seen: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.seen.append(x.detach().to(self.mean.dtype).mean((0, 2, 3)))
        return x - self.mean[:, None, None]

    def update(self, data_parallel: bool) -> None:
        """Takes in the step's microbatches."""
        fault, mean = self.fault, torch.stack(self.seen).mean(0)
        self.seen.clear()
        if data_parallel:
            mean = fault.reduce(mean, "statistics-reduce", self, mean=True)
        factor = fault.mutant.factor if fault.acts("buffer-momentum", self) else 1
        if not fault.acts("frozen-buffer", self):
            self.mean.lerp_(mean, MOMENTUM * factor)


class LanguageModel(nn.Module):
    """A GPT of two blocks, or 16 gated MLPs with RMSNorm."""

    def __init__(self, fault: Fault, deep: bool) -> None:
        super().__init__()
        style = "rms" if deep else "layer"
        if deep:
            bodies = [GatedMlp(fault) for _ in range(16)]
        else:
            bodies = [Mlp(fault, WIDTH, "gelu") if i % 2 else Attention(fault) for i in range(4)]
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.positions = Positions()
        self.layers = nn.ModuleList(Layer(fault, Norm(fault, style, WIDTH), b) for b in bodies)
        self.norm = Norm(fault, style, WIDTH)
        self.head = Dense(fault, WIDTH, VOCAB, bias=not deep)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.positions(self.embedding(tokens))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class ConvNet(nn.Module):
    """Labels each pixel."""

    def __init__(self, fault: Fault) -> None:
        super().__init__()
        self.stem = Dense(fault, 3, CHANNELS, bias=True, conv=True)
        self.act = Activation(fault, "relu")
        self.centre = Centre(fault)
        self.layers = nn.ModuleList(
            Layer(fault, Norm(fault, "group", CHANNELS), Mlp(fault, CHANNELS, "relu", conv=True))
            for _ in range(3)
        )
        self.head = Dense(fault, CHANNELS, CLASSES, bias=True, conv=True)

    def forward(self, images: Tensor) -> Tensor:
        x = self.centre(self.act(self.stem(images)))
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def build(name: str, fault: Fault, seed: int) -> nn.Module:
    """The whole model in FP32. It uses no global random state, which threads would share."""
    model = ConvNet(fault) if name == "conv" else LanguageModel(fault, deep=name == "deep")
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False):
            values = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() == 1:
                values = 0.1 * values + (key == "weight")
            elif isinstance(module, Dense):
                values *= 0.7 * parameter[0].numel() ** -0.5
            parameter.data = values
    return model


def cut(model: nn.Module, rank: int) -> set[Tensor]:
    """Keeps this rank's half for tensor parallelism, and returns the parameters that were cut."""
    halves = set()
    for module in model.modules():
        if isinstance(module, Layer):
            module.is_cut = True
        if isinstance(module, Dense) and module.cut is not None:
            for parameter in module.parameters():
                pieces = parameter.data.chunk(2 * module.fused, module.cut)
                parameter.data = torch.cat(pieces[rank::2], module.cut)
                halves.add(parameter)
    return halves


def batch(name: str, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The inputs and labels of one step."""
    if name == "conv":
        images = torch.randn(BATCH, 3, PIXELS, PIXELS, generator=generator)
        return images, torch.randint(CLASSES, (BATCH, PIXELS, PIXELS), generator=generator)
    tokens = torch.randint(VOCAB, (BATCH, TOKENS + 1), generator=generator)
    return tokens[:, :-1], tokens[:, 1:]
