"""Writes a generated pair's values as msprobe dumps them, one `torch.save` file for each tensor.

export.py REFERENCE CANDIDATE FOLDER

The peers get the easier job: the candidate's shards are already joined, and a tensor that is one
module's output and the next one's input is there only once. msprobe gets two indexes: "share"
lists every fifth tensor, and "start-up" a single small one.
"""

import collections
import json
import math
import sys
from pathlib import Path
from typing import Any

import h5py
import torch

MSPROBE_STRIDE = 5  # It shares no factor with the number of tensors in a layer.

Key = tuple[bytes, bytes, bytes]
Shards = dict[int, list[torch.Tensor]]  # By microbatch, in the order of the ranks.


def read_shards(folder: Path) -> dict[Key, Shards]:
    """The BF16 tensors of a trace of one step and one replica, as views of its files."""
    found: dict[Key, Shards] = collections.defaultdict(lambda: collections.defaultdict(list))
    for path in sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)):
        with h5py.File(path) as file:
            index, calls = file["index"][()], file["calls"][()]
        values = torch.from_file(str(path), size=path.stat().st_size // 2, dtype=torch.bfloat16)
        for row in index[index["dtype"] == b"bfloat16"]:
            microbatch = calls[row["call_row"]]["microbatch"] if row["call_row"] >= 0 else 0
            shard = values[row["offset"] // 2 :][: row["end"]].view(json.loads(row["shape"]))
            found[row["module"], row["role"], row["path"]][microbatch].append(shard)
    return found


def join(shards: Shards, shape: torch.Size) -> torch.Tensor:
    """Microbatches lie along dim 1, and the ranks cut the first dim, the last or neither."""
    batches = []
    for parts in shards.values():
        cut = [dim for dim in (0, -1) if parts[0].shape[dim] != shape[dim]]
        batches.append(torch.cat(parts, cut[0]) if cut else parts[0].clone())
    return batches[0] if len(batches) == 1 else torch.cat(batches, 1)


def describe(tensor: torch.Tensor, path: Path) -> dict[str, Any]:
    """The tensor's entry in msprobe's index."""
    least, most = tensor.aminmax()
    summary = {"Max": most, "Min": least, "Mean": tensor.mean(), "Norm": tensor.norm()}
    return {
        "type": "torch.Tensor",
        "dtype": str(tensor.dtype),
        "shape": list(tensor.shape),
        **{name: value.item() for name, value in summary.items()},
        "requires_grad": False,
        "data_name": path.name,
    }


def main() -> None:
    reference, candidate = (read_shards(Path(folder)) for folder in sys.argv[1:3])
    distinct = {shards[0][0].data_ptr(): key for key, shards in reference.items()}
    for side, trace in (("reference", reference), ("candidate", candidate)):
        folder = Path(sys.argv[3]) / side / "dump_tensor_data"
        folder.mkdir(parents=True)
        calls = {}
        for number, key in enumerate(distinct.values()):
            name = f"Module.{number}.Layer.forward.0"
            whole = join(trace[key], reference[key][0][0].shape)
            path = folder / f"{name}.output.0.pt"
            torch.save(whole, path)
            if number % MSPROBE_STRIDE == 0:
                calls[name] = {
                    "input_args": [],
                    "input_kwargs": {},
                    "output": [describe(whole, path)],
                }
        smallest = min(calls, key=lambda name: math.prod(calls[name]["output"][0]["shape"]))
        for index, data in (("share", calls), ("start-up", {smallest: calls[smallest]})):
            dump = {"task": "tensor", "level": "L0", "framework": "pytorch"}
            dump |= {"dump_data_dir": str(folder), "data": data}
            folder.with_name(f"{index}.json").write_text(json.dumps(dump))


if __name__ == "__main__":
    main()
