import functools

import pytest


@pytest.fixture(scope="session")
def versus(lab):
    """`Lab.versus` in exact mode."""
    record = functools.partial(lab.record, options=["--exact"])
    reference = functools.cache(lambda script, model: record(script, 1, model))
    return lambda script, model, ranks, flags: lab.compare(
        reference(script, model), record(script, ranks, f"{model} {flags}")
    )
