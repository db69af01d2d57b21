"""Lightning's Trainer, with validation, clipping and a checkpoint after every step."""

import pytorch_lightning as pl
import small_lm as lm
import torch

flags = lm.parser()
flags.add_argument("--shuffle", action="store_true", help="leave the sampler to Lightning")
args = flags.parse_args()


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = lm.LM(args.bug)

    def training_step(self, text):
        return lm.loss_of(self.lm, text)

    def validation_step(self, text):
        self.log("loss", lm.loss_of(self.lm, text), sync_dist=True)

    def configure_optimizers(self):
        return lm.adamw(self.parameters(), args.bug)

    def train_dataloader(self):
        data = lm.texts().flatten(0, 1)
        sampler = torch.utils.data.DistributedSampler(data, lm.RANKS, lm.RANK, shuffle=False)
        size = lm.BATCH // lm.RANKS // args.accumulate
        return torch.utils.data.DataLoader(data, size, sampler=None if args.shuffle else sampler)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(lm.texts(1)[0], 4)

    def on_train_start(self):
        if args.bug == "reduction":
            self.trainer.model.register_comm_hook(None, lm.sum_instead_of_mean)


pl.Trainer(
    accelerator="cpu",
    devices=lm.RANKS,
    strategy="ddp" if lm.RANKS > 1 else "auto",
    precision={"fp32": "32-true", "bf16": "bf16-mixed"}[args.dtype],
    max_epochs=1,
    accumulate_grad_batches=args.accumulate,
    gradient_clip_val=0.2,
    logger=False,
    enable_progress_bar=False,
    enable_checkpointing=bool(args.save),
    callbacks=[pl.callbacks.ModelCheckpoint(args.save, every_n_train_steps=1)] * bool(args.save),
).fit(Task())
