"""Builds the models of tiny_models.py, makes up their data, and computes their gradients."""

import copy
import inspect
from typing import Any

import tiny_models as tiny
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

Sample = dict[str, torch.Tensor]

FACTORIES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "translation": "AutoModelForSeq2SeqLM",
    "image": "AutoModelForImageClassification",
    "transcription": "AutoModelForSpeechSeq2Seq",
    "ctc": "AutoModelForCTC",
    "caption": "AutoModelForImageTextToText",
    "patch caption": "AutoModelForImageTextToText",
}
LENGTHS = [14, 9, 12, 10]
IGNORED = -100
# What these are padded with. Anything else has one size.
PADDING = {
    "input_ids": tiny.PAD,
    "labels": IGNORED,
    "attention_mask": 0,
    "decoder_attention_mask": 0,
    "position_ids": 0,
    "mm_token_type_ids": 0,
    "input_values": 0,
}


def without_dropout(config: Any) -> None:
    """Also turns off layer drop and stochastic depth."""
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            without_dropout(value)
        elif "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)


def build(name: str, dtype: torch.dtype, eager: bool = False) -> Any:
    """A model with random weights."""
    architecture = tiny.ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(architecture.config))
    without_dropout(config)
    attention = "sdpa" if architecture.sdpa and not eager else "eager"
    factory = getattr(transformers, FACTORIES[architecture.task])
    return factory.from_config(config, dtype=dtype, attn_implementation=attention).train()


def sample(task: str, length: int, generator: torch.Generator) -> Sample:
    """One example, with no batch dimension and no padding."""

    def words(count: int) -> torch.Tensor:
        return torch.randint(tiny.FIRST_WORD, tiny.VOCABULARY, (count,), generator=generator)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    if task == "image":
        label = words(1)[0] % tiny.CLASSES
        return {"pixel_values": noise(3, tiny.PIXELS, tiny.PIXELS), "labels": label}
    if task == "transcription":
        return {"input_features": noise(tiny.MEL_BINS, tiny.MEL_FRAMES), "labels": words(length)}
    if task == "ctc":
        return {"input_values": noise(15 * length), "labels": words(length // 2)}
    ids = words(length)
    if task == "translation":
        return {"input_ids": ids, "labels": words(length - 3)}
    if task == "masked":
        hidden = torch.randperm(length, generator=generator) < length // 3
        labels = ids.masked_fill(~hidden, IGNORED)
        return {"input_ids": ids.masked_fill(hidden, tiny.MASK), "labels": labels}
    # Nothing predicts a text's first token. With padding on the left, a pad token would.
    prompt, image = [tiny.START], {}
    if task != "causal":
        prompt = [tiny.IMAGE_START, *[tiny.IMAGE] * 4, tiny.IMAGE_END]
        image = {"pixel_values": noise(3, tiny.PIXELS, tiny.PIXELS)}
    ids[: len(prompt)] = torch.tensor(prompt)
    if task == "patch caption":
        image = {
            "pixel_values": noise(16, 3 * 2 * tiny.PATCH**2),
            "image_grid_thw": torch.tensor([1, 4, 4]),
            "mm_token_type_ids": (ids == tiny.IMAGE).long(),
        }
    return image | {"input_ids": ids, "labels": ids.masked_fill(ids < tiny.FIRST_WORD, IGNORED)}


class Batch:
    """The samples of one step, of which a rank or a microbatch takes some rows."""

    def __init__(self, model: Any, padded: bool, generator: torch.Generator) -> None:
        architecture = tiny.ARCHITECTURES[model.config.model_type]
        self.task, self.dtype = architecture.task, model.dtype
        self.side = architecture.pad if padded else "right"
        lengths = LENGTHS if padded else [LENGTHS[0]] * len(LENGTHS)
        self.samples = [sample(self.task, length, generator) for length in lengths]
        self.rows = range(len(lengths))
        positions = "position_ids" in inspect.signature(model.forward).parameters
        for one in self.samples if padded else []:
            if (source := one.get("input_ids", one.get("input_values"))) is not None:
                one["attention_mask"] = torch.ones_like(source, dtype=torch.long)
            if self.task in ("translation", "transcription"):
                one["decoder_attention_mask"] = torch.ones_like(one["labels"])
            if self.task == "causal" and self.side == "left" and positions:
                one["position_ids"] = torch.arange(len(one["input_ids"]))

    def inputs(self, rows: range, same_length: bool) -> Sample:
        """Pads to the longest of these rows, or with `same_length` to that of the whole batch."""
        inputs = {}
        for name, first in self.samples[0].items():
            column = [self.samples[row][name] for row in (self.rows if same_length else rows)]
            if name in PADDING and first.dim():
                tensor = pad_sequence(column, True, PADDING[name], self.side)
            else:
                tensor = torch.stack(column)
            tensor = tensor[list(rows)] if same_length else tensor
            inputs[name] = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        if self.task == "patch caption":  # The patches of all images form one sequence.
            inputs["pixel_values"] = inputs["pixel_values"].flatten(0, 1)
        return inputs

    def targets(self, rows: range) -> int:
        """How many terms the model's loss is the mean of: tokens, but for CTC whole samples."""
        if self.task == "ctc":
            return len(rows)
        return sum(int((self.samples[row]["labels"] != IGNORED).sum()) for row in rows)

    def backward(
        self, model: Any, rows: range, micro: int = 0, same_length: bool = False, ranks: int = 1
    ) -> float:
        """Adds these rows' share of the gradient, times the `ranks` that it is averaged over."""
        total, size = 0.0, micro or len(rows)
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            share = ranks * self.targets(part) / self.targets(self.rows)
            loss = model(**self.inputs(part, same_length)).loss.float() * share
            loss.backward()
            total += loss.item()
        return total
