import json
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("faulty_job.py")


class Jobs:
    """Runs the scenarios of faulty_job.py."""

    def __init__(self, lab):
        self._lab = lab

    def flags(self, scenario, ranks, folder, **options):
        request = json.dumps({"ranks": ranks, "options": options}, default=str)
        return f"{scenario} {folder} {self._lab.new_path()} '{request}'"

    def command(self, *arguments, **options):
        return self._lab.command(JOB, 1, self.flags(*arguments, **options))

    def __call__(self, scenario, ranks=2, folder=None, **options):
        """Gives the trace's folder, and each rank's exit status and output."""
        folder = folder or self._lab.new_path()
        result = self._lab.run(JOB, 1, self.flags(scenario, ranks, folder, **options))
        assert result.status == 0, result.text
        return folder, json.loads(result.text.splitlines()[-1])

    @staticmethod
    def one_error(ranks):
        """The TraceError that every one of these ranks has caught."""
        errors = {output.partition("TraceError: ")[2] for _, output in ranks}
        assert [status for status, _ in ranks] == [0] * len(ranks) and len(errors) == 1, ranks
        text = errors.pop()
        assert "help: " in text, ranks
        return text

    @staticmethod
    def weights(ranks):
        """A hash of the weights with which all these ranks have finished their training."""
        assert [status for status, _ in ranks] == [0] * len(ranks), ranks
        [digest] = {output.partition("weights: ")[2].split()[0] for _, output in ranks}
        return digest


@pytest.fixture(scope="session")
def job(lab):
    return Jobs(lab)


@pytest.fixture(scope="session")
def whole(job):
    """The trace of one sound rank."""
    return job("Sound", 1)[0]


@pytest.fixture(scope="session")
def untraced_weights(job):
    return job.weights(job("Untraced")[1])
