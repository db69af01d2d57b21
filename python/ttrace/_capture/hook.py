"""What all hooks share."""

import sys
from collections.abc import Callable
from typing import Any

import torch

Hook = Callable[..., Any]
Guard = Callable[[Hook], Hook]  # Wraps a hook, so that its exceptions do not reach the job.


def uncompiled(hook: Hook) -> Hook:
    """Keeps `torch.compile` out of a hook, when a whole step function is compiled."""
    return torch.compiler.disable(hook) if "torch._dynamo" in sys.modules else hook
