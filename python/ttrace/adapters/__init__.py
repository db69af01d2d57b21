"""What ttrace knows of each training framework. docs/reference/adapters.md shows how to add one."""

from ttrace.adapters._base import (
    Adapter,
    LocalTensor,
    OptimizerShard,
    StepObserver,
    StoredParameter,
    TracedModel,
)

__all__ = [
    "Adapter",
    "LocalTensor",
    "OptimizerShard",
    "StepObserver",
    "StoredParameter",
    "TracedModel",
]
