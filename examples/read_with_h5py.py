"""Reads a tensor from a trace with h5py alone.

read("runs/reference/step0-rank0.h5", "mlp.fc1", "gradient", "weight")
"""

import json
from typing import Any

import h5py
import numpy as np


def read(
    file: Any, module: str, role: str, path: str = "", *, microbatch: int = 0, call: int = 0
) -> np.ndarray:
    """One rank's shard of a tensor. BF16 and FP8 come as float32."""
    with h5py.File(file, "r") as f:
        calls, index = f["calls"][()], f["index"][()]
        for row in index:
            if [row[key].decode() for key in ("module", "role", "path")] != [module, role, path]:
                continue
            if row["call_row"] >= 0:
                made = calls[row["call_row"]]
                if (made["microbatch"], made["call"]) != (microbatch, call):
                    continue
            if row["missing"]:
                raise ValueError(f"not captured: {row['missing'].decode()}")
            if "sketch" in index.dtype.names and row["sketch"]:
                raise ValueError("only its sketch is stored")
            dataset = f["tensors"][str(row["dataset"])]
            offsets = index["offset"][index["dataset"] == row["dataset"]]
            before = row["offset"] and row["offset"] - offsets[offsets > 0].min()
            start = before // dataset.id.get_type().get_size()
            if row["dtype"] in (b"bfloat16", b"float8_e5m2"):
                dataset = dataset.astype("float32")
            values = np.ravel(dataset[()])[start:][: row["end"] - row["begin"]]
            if row["dtype"] == b"float8_e4m3fn":
                exponent, fraction = (values >> 3 & 15).astype(int), values & 7
                size = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction / 512)
                size = np.where(values & 127 == 127, np.nan, size)
                values = np.where(values & 128, -size, size).astype("float32")
            if row["dtype"] == b"bool":
                values = values.astype(bool)
            shape = json.loads(row["shape"])
            return values.reshape(shape if values.size == np.prod(shape) else -1)
    raise KeyError((module, role, path))
