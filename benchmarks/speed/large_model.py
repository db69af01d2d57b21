"""Checks a model of a billion parameters under TP, and scales its bytes to seven billion."""

import collections
import json
import shlex
import sys
from pathlib import Path

import tables
import timing
from workspace import HERE, TTRACE, Workspace

TRAIN = HERE.parents[1] / "examples/megatron/train.py"
BUG, PLACE = "missing-forward-reduce", "decoder.layers.1.mlp.linear_fc2"
LARGE = {"layers": 20, "hidden": 2048, "seq": 288, "vocab": 16384}
QUICK = {"layers": 2, "hidden": 64, "seq": 16, "vocab": 128}
SEVEN_BILLION = {"layers": 32, "hidden": 4096, "seq": 4096, "vocab": 32000}


def _bytes_by_kind(trace: Path) -> collections.Counter[str]:
    """Each distinct tensor counts once on each rank. The rest is the tables and HDF5's own."""
    import h5py
    import numpy

    found: collections.Counter[str] = collections.Counter()
    for path in trace.glob("step0-*.h5"):
        with h5py.File(path) as file:
            index = file["index"][()]
            ends = {int(name): d.id.get_offset() + d.nbytes for name, d in file["tensors"].items()}
        offsets, rows = numpy.unique(index["offset"], return_index=True)
        for offset, after, row in zip(offsets, [*offsets[1:], numpy.inf], index[rows], strict=True):
            size = int(min(after, ends.get(row["dataset"], 0)) - offset) if offset else 0
            shape = json.loads(row["shape"])
            if row["call_row"] < 0:
                kind = "parameters" if row["module"].startswith(b"decoder") else "vocabulary"
            else:
                kind = "squares" if shape[-2:] == shape[-1:] * 2 else "activations"
            found[kind] += size
            found["tables"] -= size
        found["tables"] += path.stat().st_size
    return found


def _scaled(found: collections.Counter[str], sizes: dict[str, int]) -> float:
    """A sketch grows with its rows. Attention's scores and masks, the "squares", are left out:
    a model of that size has fused attention, and shows neither."""
    layers, hidden, tokens, vocabulary = (SEVEN_BILLION[key] / sizes[key] for key in sizes)
    factors = {
        "parameters": layers * hidden,
        "vocabulary": vocabulary,
        "activations": layers * tokens,
        "tables": layers,
    }
    return sum(found[kind] * factor for kind, factor in factors.items())


def measure(workspace: Workspace) -> None:
    sizes = QUICK if workspace.quick else LARGE
    tables.section("A large model", f"One FP32 step of Megatron-Core's Llama, with {sizes}.")
    flags = "--style llama --fused-attention --micro-batch 1 --global-batch 1 "
    flags += " ".join(f"--{key} {value}" for key, value in sizes.items())

    def command(ranks: int, more: str = "") -> str:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        return f"{shlex.join([*torchrun, f'--nproc-per-node={ranks}', str(TRAIN)])} {flags} {more}"

    folder = workspace.folder / "large-model"
    folder.mkdir()
    gate = {
        "reference": command(1),
        "candidates": {"correct": command(2, "--tp 2"), "bug": command(2, f"--tp 2 --bug {BUG}")},
        "steps": "0:1",
        "dir": str(folder),
        **({"sketch": True} if workspace.quick else {}),
    }
    (folder / "ttrace.yaml").write_text(json.dumps(gate, indent=2))
    options = ["--config", folder / "ttrace.yaml", "--json", folder / "report.json"]
    done = timing.run([TTRACE, "check", *options], status=1)
    print(f"\n```text\n{done.errors}{done.output}```\n\nThe check took {done.seconds:.0f} s.")
    correct, bug = (c["report"] for c in json.loads(options[-1].read_text())["candidates"])
    if correct["verdict"] != "match" or bug["findings"][0]["module"] != PLACE:
        raise SystemExit("error: the check gave a wrong answer")
    traces = {"One device": "reference", "TP 2": "candidates/correct/candidate"}
    rows = []
    for name, trace in traces.items():
        found = _bytes_by_kind(folder / "1" / trace)
        rows.append([name, f"{found.total() / 1e6:.1f}", f"{_scaled(found, sizes) / 1e6:.0f}"])
    tables.table(["Run", "MB for the step", "Scaled to 7B and 4,096 tokens"], rows)
