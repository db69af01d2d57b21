"""The paths under which a call's tensors are stored, which kept traces depend on."""

import collections
import dataclasses

import pytest
import torch
from transformers.modeling_outputs import CausalLMOutput

from ttrace._capture import tree

X = torch.ones(1)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    ids: object
    extra: object = None


class Rows(list):
    pass


def holding_itself():
    values = [X]
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("value", "paths"),
    [
        (X, [""]),
        ((None, {"a": [X, 1, X]}, torch.nn.Parameter(X)), ["1.a.0", "1.a.2"]),
        (Pair(X, X), ["0", "1"]),
        (X.max(0), ["0", "1"]),
        (Batch(X, Rows([X])), ["ids", "extra.0"]),
        (collections.UserDict(labels=X), ["labels"]),
        (CausalLMOutput(logits=X, hidden_states=(X,)), ["logits", "hidden_states.0"]),
        (collections.deque([X]), []),
        (holding_itself(), [f"{'1.' * depth}0" for depth in range(8)]),
    ],
)
def test_tensors_are_found_and_replaced_under_their_paths(value, paths):
    assert [path for path, _ in tree.tensors(value)] == paths
    other = torch.zeros(1)
    replaced = tree.replace(value, lambda: other)
    assert type(replaced) is type(value)
    assert [path for path, tensor in tree.tensors(replaced) if tensor is other] == paths
    assert not any(tensor is other for _, tensor in tree.tensors(value))
