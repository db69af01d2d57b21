"""DeepSpeed's engine, with its own accumulation and clipping. Without --zero, plain PyTorch."""

import deepspeed
import small_lm as lm
import torch

flags = lm.parser()
flags.add_argument("--zero", type=int)
args = flags.parse_args()
model = lm.LM(args.bug, args.seed)
optimizer = lm.adamw(model.parameters(), args.bug)

if args.zero is None:
    for text in lm.texts():
        optimizer.zero_grad()
        lm.loss_of(model, text).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    raise SystemExit

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Slowly, any CPU does.
deepspeed.init_distributed("gloo")
config = {
    "train_batch_size": lm.BATCH,
    "gradient_accumulation_steps": args.accumulate,
    "gradient_clipping": 0.2,
    "bf16": {"enabled": args.dtype == "bf16"},
    "fp16": {"enabled": args.dtype == "fp16"},
    "zero_optimization": {
        "stage": args.zero,
        "stage3_param_persistence_threshold": 100,  # Only the smallest stay whole.
        "reduce_bucket_size": 100_000,
        "allgather_bucket_size": 100_000,
    },
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
assert args.zero < 3 or model.head.weight.numel() == 0


def summing(reduce, position):
    """The sum over the ranks is not divided."""

    def wrong(*operands, **options):
        if operands[position].numel() > 1:
            operands[position].mul_(lm.RANKS)
        return reduce(*operands, **options)

    return wrong


if args.bug == "reduction":
    for name, position in (("all_reduce", 0), ("reduce", 0), ("reduce_scatter_fn", 1)):
        setattr(deepspeed.comm, name, summing(getattr(deepspeed.comm, name), position))

for text in lm.texts():
    for microbatch in text.chunk(lm.RANKS)[lm.RANK].chunk(args.accumulate):
        engine.backward(lm.loss_of(engine, microbatch))
        engine.step()
    if args.save:
        engine.save_checkpoint(args.save)
