"""A Llama with LoRA, under Hugging Face's Trainer or in a loop with Accelerate."""

import tempfile

import accelerate
import peft
import small_lm as lm
import torch
import transformers

flags = lm.parser()
flags.add_argument("--loop", choices=["trainer", "accelerate"], default="trainer")
flags.add_argument("--recompute", action="store_true")
args = flags.parse_args()

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=lm.VOCABULARY,
    hidden_size=lm.WIDTH,
    intermediate_size=2 * lm.WIDTH,
    num_hidden_layers=2,
    num_attention_heads=4,
)
model = transformers.LlamaForCausalLM(config)
if args.bug == "model":
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-3
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05))
data = [{"input_ids": text, "labels": text} for text in lm.texts().flatten(0, 1)]
size = lm.BATCH // lm.RANKS // args.accumulate

if args.bug == "reduction":
    wrap = torch.nn.parallel.DistributedDataParallel.__init__

    def wrap_and_sum(ddp, *arguments, **options):
        wrap(ddp, *arguments, **options)
        ddp.register_comm_hook(None, lm.sum_instead_of_mean)

    torch.nn.parallel.DistributedDataParallel.__init__ = wrap_and_sum

if args.loop == "trainer":
    settings = transformers.TrainingArguments(
        args.save or tempfile.gettempdir(),
        use_cpu=True,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=args.recompute,
        bf16=args.dtype == "bf16",
        learning_rate=1e-2,
        adam_beta1=0.5 if args.bug == "optimizer" else 0.9,
        warmup_steps=2,
        num_train_epochs=1,
        save_strategy="steps" if args.save else "no",
        save_steps=1,
        disable_tqdm=True,
    )
    transformers.Trainer(model, settings, train_dataset=data).train()
else:
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=args.accumulate,
        mixed_precision="bf16" if args.dtype == "bf16" else "no",
    )
    model, optimizer, batches = accelerator.prepare(
        model, lm.adamw(model.parameters(), args.bug), torch.utils.data.DataLoader(data, size)
    )
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if args.save:
            accelerator.save_state(args.save)
