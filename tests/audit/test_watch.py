"""`ttrace.watch` over whole training runs."""

import pytest
import torch

import ttrace

JOB = """
import hashlib
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if "fsdp" in sys.argv:
    from torch.distributed.fsdp import fully_shard
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
else:
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(rank)
if "watch" in sys.argv:
    ttrace.watch(model, optimizer, every=5)
try:
    for step in range(12):
        weight = layers[1][0].weight.data
        if "flip" in sys.argv and (step, rank) == (7, 2):
            getattr(weight, "_local_tensor", weight).view(torch.int32)[3, 5] ^= 1 << 10
        train_step()
except ttrace.TraceError as error:
    os.write(1, f"rank {rank} stopped in step {step}: {error}\\n".encode())
else:
    values = [getattr(p, "_local_tensor", p).detach().numpy().tobytes() for p in model.parameters()]
    os.write(1, f"{rank} {hashlib.sha1(b''.join(values)).hexdigest()}\\n".encode())
dist.barrier()
"""


def test_it_changes_no_bit_of_a_sound_run(lab, script):
    plain, watched = (lab.run(script(JOB), 2, flags) for flags in ("", "watch"))
    assert watched.status == 0 and len(watched.text.splitlines()) == 2, watched.text
    assert sorted(watched.text.splitlines()) == sorted(plain.text.splitlines())


@pytest.mark.parametrize(("ranks", "flags"), [(3, ""), (4, "fsdp")])
def test_every_rank_names_one_flipped_bit(lab, script, ranks, flags):
    text = lab.run(script(JOB), ranks, f"watch flip {flags}").text
    said = "stopped in step 10: the replicas of layers.1.0.weight have parted by step 10"
    assert text.count(said) == ranks, text
    assert "rank 2 and" in text and "agreed in step 5" in text and "more weights" not in text


@pytest.mark.parametrize("wrong", [{"every": 0}, {"every": 1.5}, {"on_error": "warn"}])
def test_a_wrong_argument_is_refused(wrong):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ttrace.TraceError, match="help:"):
        ttrace.watch(model, torch.optim.SGD(model.parameters()), **wrong)
