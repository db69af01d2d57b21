"""What `ttrace.watch` costs a real training run."""

import json
import os
import subprocess
import sys

import tables
from workspace import HERE, Workspace

EVERY = 100


def measure(workspace: Workspace) -> None:
    tables.section("Watch", "GPT-2 with AdamW under DDP, on two ranks with 256 tokens each.")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = [HERE / "programs/watched_training.py", "quick" if workspace.quick else "full"]
    output = subprocess.check_output(launcher + job, env={**os.environ, "PYTHONPATH": str(HERE)})
    cost = json.loads(output.splitlines()[-1])
    share = (cost["check"] + (EVERY - 1) * cost["idle"]) / (EVERY * cost["step"])
    named = "h.1.mlp.c_fc.weight" in (cost["finding"] or "")
    tables.targets(
        [
            tables.figure("A step without the watch", cost["step"], " s"),
            tables.figure("One check", cost["check"], " s"),
            tables.under(f"Time added at every={EVERY}", 100 * share, 1, "%"),
            ["Weights, with it and without", "", "identical", tables.yes(cost["same"])],
            ["One flipped bit on one rank", "", "named", tables.yes(named)],
        ]
    )
