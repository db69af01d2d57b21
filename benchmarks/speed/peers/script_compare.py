"""The comparison that a user would write: each tensor's relative error, in torch, in chunks.

script_compare.py REFERENCE_FOLDER CANDIDATE_FOLDER THREADS
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

CHUNK = 1 << 18


def relative_error(reference: torch.Tensor, candidate: torch.Tensor) -> float:
    differences = squares = 0.0
    chunks = (tensor.flatten().split(CHUNK) for tensor in (reference, candidate))
    for ours, theirs in zip(*chunks, strict=True):
        ours = ours.float()
        difference = theirs.float().sub_(ours)
        differences += difference.dot(difference).item()
        squares += ours.dot(ours).item()
    return (differences / squares) ** 0.5


def main() -> None:
    reference, candidate = map(Path, sys.argv[1:3])
    # A thread for each tensor: torch's own threads would wait for each other after every chunk.
    torch.set_num_threads(1)

    def compare(file: Path) -> float:
        return relative_error(*(torch.load(f, mmap=True) for f in (file, candidate / file.name)))

    start = time.perf_counter()
    with ThreadPoolExecutor(int(sys.argv[3])) as threads:
        errors = list(threads.map(compare, sorted(reference.glob("*.pt"))))
    print(json.dumps({"errors": errors, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
