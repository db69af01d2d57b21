"""FullyShardedDataParallel around each block. On one rank, plain PyTorch."""

import small_lm as lm
import torch
from torch.distributed import fsdp

flags = lm.parser()
flags.add_argument("--orig-params", action="store_true")
flags.add_argument("--strategy", default="FULL_SHARD")
args = flags.parse_args()
model = lm.LM(args.bug, args.seed)

if lm.RANKS > 1:
    torch.distributed.init_process_group("gloo")
    model = fsdp.FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([lm.Block]),
        sharding_strategy=fsdp.ShardingStrategy[args.strategy],
        mixed_precision=fsdp.MixedPrecision(lm.DTYPES[args.dtype]),
        use_orig_params=args.orig_params,
    )
    if args.bug == "reduction":
        model.blocks[0]._gradient_predivide_factor = 1 / lm.RANKS

optimizer = lm.adamw(model.parameters(), args.bug)
for text in lm.texts():
    optimizer.zero_grad()
    for microbatch in text.chunk(lm.RANKS)[lm.RANK].chunk(args.accumulate):
        (lm.loss_of(model, microbatch) / args.accumulate).backward()
    if lm.RANKS > 1:
        model.clip_grad_norm_(0.2)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
    optimizer.step()
