# Source: deepspeedai/DeepSpeed#8437 (open)
# Mechanism: Muon orthogonalises the shard that a rank holds, not the whole matrix, so the update depends on the
#   sharding. FP32 model, the iteration in BF16 as is usual. FSDP2 stands in for tensor parallelism.
import torch
from toy import GPT, RANK, WORLD, batch, lm_loss, main

import ttrace


def orthogonalise(m):
    x = m.bfloat16()
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if tall else x).float()


class Muon(torch.optim.Optimizer):
    def __init__(self, params, per_shard):
        super().__init__(params, {"lr": 0.02})
        self.per_shard = per_shard

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            m = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p)).lerp_(p.grad, 0.05)
            if WORLD == 1:
                p.sub_(orthogonalise(m), alpha=0.02)
            elif self.per_shard:
                p.to_local().sub_(orthogonalise(m.to_local()), alpha=0.02)
            else:
                p.to_local().sub_(orthogonalise(m.full_tensor()).chunk(WORLD)[RANK], alpha=0.02)


def train(candidate, bug, steps):
    torch.manual_seed(0)
    model = GPT()
    if candidate:
        from torch.distributed.fsdp import fully_shard

        for module in [*model.blocks, model]:
            fully_shard(module)
    hidden = {n for n, p in model.named_parameters() if p.dim() == 2 and n.startswith("blocks")}
    muon = Muon([p for n, p in model.named_parameters() if n in hidden], bug)
    adam = torch.optim.AdamW([p for n, p in model.named_parameters() if n not in hidden], lr=1e-3)
    for step in range(steps):
        with ttrace.trace(model):
            model.zero_grad()
            loss = lm_loss(model, batch(step).chunk(WORLD)[RANK])
            loss.backward()
            muon.step()
            adam.step()


main(train)
