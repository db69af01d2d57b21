"""Shows that Megatron-Core's fused cross-entropy rounds the gradient of FP32 logits to BF16."""

import torch
import torch.distributed as dist
from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
logits = torch.randn(4, 2, 8, requires_grad=True)
labels = torch.zeros(4, 2, dtype=torch.long)
with torch.compiler.set_stance("force_eager"):
    loss = fused_vocab_parallel_cross_entropy(logits.clone(), labels, dist.group.WORLD)
    [gradient] = torch.autograd.grad(loss.sum(), logits)
print("The gradient has only BF16's digits:", torch.equal(gradient, gradient.bfloat16().float()))
