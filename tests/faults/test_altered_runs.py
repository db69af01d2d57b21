"""An exception between the blocks of an altered run leaves no checkpoint."""

import pytest
from harness import ttrace

LOOP = """
    for step in range(2):
        with ttrace.trace(model, optimizer):
            train_step()
"""


@pytest.fixture(scope="module")
def record_altered(lab):
    references = []

    def record(script, body):
        if not references:
            references.append(lab.record(script(LOOP)))
        command = lab.command(script(body))
        return ttrace("record", "--weights-from", references[0], lab.new_path(), "--", *command)

    return record


@pytest.mark.parametrize(
    "save",
    [
        "state = model.state_dict(); os.mkdir(PATH)",
        "torch.save(model, PATH)",
    ],
)
def test_a_finally_clause_saves_nothing(record_altered, script, tmp_path, save):
    body = f"""
        PATH = "{tmp_path}/checkpoint"
        try:
            for step in range(2):
                with ttrace.trace(model, optimizer):
                    train_step()
                raise OSError("the data loader" + " failed")
        finally:
            {save}
    """
    result = record_altered(script, body)
    assert result.status == 2 and "the data loader failed" in result.text, result.text
    assert list(tmp_path.iterdir()) == []


def test_a_run_goes_on_after_exceptions_that_it_handles(record_altered, script, tmp_path):
    body = f"""
        def fill_cache():
            try:
                open("{tmp_path}/absent")
            except FileNotFoundError:
                torch.save({{}}, "{tmp_path}/cache")

        try:
            torch.load("{tmp_path}/absent")
        except FileNotFoundError:
            for step in range(2):
                with ttrace.trace(model, optimizer):
                    train_step()
                model.state_dict()
                fill_cache()
                try:
                    next(iter([]))
                except StopIteration:
                    open("{tmp_path}/epoch", "w").close()
                try:
                    raise OSError("a bad sample")
                except OSError:
                    open("{tmp_path}/log", "a").close()
    """
    result = record_altered(script, body)
    assert result.status == 0, result.text
