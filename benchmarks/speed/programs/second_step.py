"""Prints what a model's second step costs, with its trace written.

second_step.py gpt2|stack DTYPE full|quick
"""

import json
import resource
import sys
import time
from unittest.mock import patch

import torch
import trainer

import ttrace
from ttrace._session import block


def main() -> None:
    torch.manual_seed(0)
    model, loss = getattr(trainer, sys.argv[1])(sys.argv[3] == "quick")
    optimizer = torch.optim.AdamW(model.to(getattr(torch, sys.argv[2])).parameters(), lr=1e-4)
    # An altered run would end before it could tell its time.
    with patch.object(block, "end_process"):
        for _ in range(2):
            optimizer.zero_grad()
            start = time.perf_counter()
            with ttrace.trace(model, optimizer):
                loss().backward()
                optimizer.step()
    memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": time.perf_counter() - start, "memory": memory}))


if __name__ == "__main__":
    main()
