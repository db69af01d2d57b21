"""Twins give each op the result that it has in real float64, and leave the job its dtypes."""

from pathlib import Path


def test_each_op_gives_its_float64_result(lab):
    result = lab.run(Path(__file__).with_name("ops_job.py"))
    assert result.status == 0 and "differs:" not in result.text, result.text
    *_, not_run, count = result.text.splitlines()
    assert not_run == "not run:" and int(count.split()[-1]) > 400


def test_the_job_starts_from_and_draws_what_it_does_in_an_ordinary_run(lab, script):
    job = script("""
        model.bfloat16()
        with ttrace.trace(model, optimizer):
            x = torch.randn(8, 16, dtype=torch.bfloat16)
            y = model(nn.functional.dropout(x, 0.5))
            print("seen", y.dtype, x.tolist(), model.head.weight.tolist(), torch.rand(2).tolist(), flush=True)
    """)
    seen = []
    for options in ([], ["--exact"]):
        lab.record(job, options=["--steps", "0:1", *options])
        seen += [line for line in lab.output.splitlines() if line.startswith("seen torch.bfloat16")]
    assert len(seen) == 2 and seen[0] == seen[1]


def test_a_jobs_own_error_reaches_it_and_is_no_leak(lab, script):
    job = script("""
        with ttrace.trace(model, optimizer):
            try:
                torch.ones(2, 3) @ torch.ones(2, 3)
            except RuntimeError as error:
                print(error, flush=True)
            train_step()
    """)
    trace = lab.record(job, options=["--steps", "0:1", "--exact"])
    assert "mat1 and mat2 shapes cannot be multiplied" in lab.output
    assert lab.compare(trace, trace).report["leaks"] == []
