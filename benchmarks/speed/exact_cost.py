"""What a traced step costs in exact mode, beside an ordinary traced step."""

import functools
import json
import os
import shutil
import subprocess
import sys

import tables
import timing
from workspace import HERE, Workspace

from ttrace._build import installed

MODELS = {
    "GPT-2, FP32": "gpt2 float32 full",
    "GPT-2, BF16": "gpt2 bfloat16 full",
    "Toy GPT-2, BF16": "gpt2 bfloat16 quick",
    "Small layers": "stack float32 full",
}


def _record(workspace: Workspace, model: str, *flags: str) -> dict[str, float]:
    """Twins stay on for a whole process, so each step gets its own."""
    folder = workspace.folder / "exact"
    job = [sys.executable, HERE / "programs/second_step.py", *model.split()]
    done = subprocess.run(
        [installed("bin/ttrace"), "record", "--steps", "1:2", *flags, folder, "--", *job],
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE)},
    )
    if done.returncode:
        raise SystemExit(f"error: the step failed\n{done.stderr[-3000:]}")
    size = sum(file.stat().st_size for file in folder.iterdir())
    shutil.rmtree(folder)
    return {**json.loads(done.stdout), "size": size}


def measure(workspace: Workspace) -> None:
    tables.section("Exact mode", "The second step with AdamW, on one compute thread.")
    rows, targets = [], []
    for name, model in MODELS.items():
        if workspace.quick and "quick" not in model:
            continue
        record = functools.partial(_record, workspace, model)
        runs = timing.alternate(
            {"ordinary": record, "exact": functools.partial(record, "--exact")}, workspace.repeats
        )
        best = {
            mode: sorted(found, key=lambda run: run["seconds"])[len(found) // 2]
            for mode, found in runs.items()
        }
        rows += [
            [
                name,
                mode,
                f"{run['seconds']:.2f}",
                f"{run['memory'] / 1e9:.2f}",
                f"{run['size'] / 1e6:,.0f}",
            ]
            for mode, run in best.items()
        ]
        ratio = best["exact"]["seconds"] / best["ordinary"]["seconds"]
        targets.append(tables.at_most(f"{name}: time, over an ordinary step's", ratio, 4))
    tables.table(["Model", "Mode", "Step, s", "Peak memory, GB", "MB written"], rows)
    tables.targets(targets)
