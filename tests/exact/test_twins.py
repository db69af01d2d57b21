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


def test_torchs_constructors_work_as_ever_inside_a_step(lab, script):
    job = script("""
        import pickle
        def shifted(x: torch.Tensor):
            return x + torch.tensor(1.5)
        with ttrace.trace(model, optimizer):
            with torch.device("meta"):
                assert torch.tensor([1.0]).is_meta
            assert torch.jit.script(shifted)(torch.ones(())) == 2.5
            assert pickle.loads(pickle.dumps(torch.tensor)) is torch.tensor
            raw = bytearray(torch.tensor([1.0, 2.0, 3.0]).numpy())
            assert torch.asarray(raw, dtype=torch.float32, copy=True).tolist() == [1, 2, 3]
            train_step()
    """)
    trace = lab.record(job, options=["--steps", "0:1", "--exact"])
    assert lab.compare(trace, trace).status == 0


def test_a_batch_is_the_same_whether_a_worker_loads_it_or_the_step(versus, script):
    job = script("""
        import sys
        def collate(samples):
            return torch.stack(samples).sin()
        data = list(torch.randn(32, 16))
        workers = sys.argv.count("workers")
        batches = iter(torch.utils.data.DataLoader(data, 8, collate_fn=collate, num_workers=workers))
        for _ in range(2):
            with ttrace.trace(model, optimizer):
                optimizer.zero_grad()
                x = next(batches)
                (model(x) - x[:, :1]).square().mean().backward()
                optimizer.step()
    """)
    result = versus(job, "", 1, "workers")
    assert result.status == 0 and result.report["strength"]["error"] < 1e-10, result.text


def test_positions_that_bf16_cannot_hold_are_a_bug(versus, script):
    job = script("""
        import sys
        model.bfloat16()
        def add_positions(module, args):
            angles = torch.arange(1000, 1016).to(torch.bfloat16 if "low" in sys.argv else torch.float32)
            return args[0] + angles.sin().bfloat16()
        model.register_forward_pre_hook(add_positions)
        for _ in range(2):
            with ttrace.trace(model, optimizer):
                optimizer.zero_grad()
                model(torch.randn(8, 16).bfloat16()).square().mean().backward()
                optimizer.step()
    """)
    assert versus(job, "", 1, "").status == 0
    assert versus(job, "", 1, "low").status == 1


def test_a_receive_in_another_dtype_than_was_sent_is_a_bug(versus, script):
    job = script("""
        import os, sys
        import torch.distributed as dist
        model.bfloat16()
        def swap(module, args):
            received = torch.empty_like(args[0], dtype=torch.half if "half" in sys.argv else None)
            sending = dist.isend(args[0], 1 - dist.get_rank())
            dist.recv(received, 1 - dist.get_rank())
            sending.wait()
            return received.bfloat16()
        if "swap" in sys.argv:
            dist.init_process_group("gloo")
            model.head.register_forward_pre_hook(lambda m, args: args[0] + (swap(m, args) - args[0]).detach())
        for _ in range(2):
            with ttrace.trace(model, optimizer):
                optimizer.zero_grad()
                model(torch.randn(8, 16).bfloat16()).square().mean().backward()
                optimizer.step()
    """)
    assert versus(job, "", 2, "swap").status == 0
    assert versus(job, "", 2, "swap half").status == 1
