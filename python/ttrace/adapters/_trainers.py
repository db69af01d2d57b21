"""The libraries that own the training loop, and leave the sharding to PyTorch or DeepSpeed:
torchtitan, Lightning, and Hugging Face's Trainer and Accelerate. This file imports none."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ttrace._introspect import attributes_of, is_instance, live_instances, version_fact
from ttrace.adapters._base import Adapter, OptimizerShard, TracedModel

_LIGHTNING = ("pytorch_lightning", "lightning.pytorch")


class TorchtitanAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return "torchtitan" in sys.modules

    def optimizer_shards(
        self, optimizer: Any, parameters: Sequence[Tensor]
    ) -> dict[Tensor, OptimizerShard | None]:
        """Its container lists all parameters, but the state and the schedule are its members'."""
        is_container = is_instance(
            optimizer, "torchtitan.components.optimizer", "OptimizersContainer"
        )
        shards: dict[Tensor, OptimizerShard | None] = {}
        for member in optimizer.optimizers if is_container else [optimizer]:
            shards |= super().optimizer_shards(member, parameters)
        return shards

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        own = attributes_of("torchtitan.components.checkpoint", "CheckpointManager", "save")
        return own + super().checkpoint_writers()

    def data_settings(self) -> dict[str, object]:
        settings = super().data_settings()
        for trainer in live_instances("torchtitan.train", "Trainer"):
            training = trainer.job_config.training
            ranks = trainer.parallel_dims.dp_replicate * trainer.parallel_dims.dp_shard
            batch = training.local_batch_size * ranks * trainer.gradient_accumulation_steps
            settings |= {
                "--training.global_batch_size": batch,
                "--training.seq_len": training.seq_len,
            }
            settings["the data-parallel size, by which torchtitan splits its data set,"] = ranks
        return settings

    def facts(self, model: TracedModel) -> dict[str, str]:
        return super().facts(model) | version_fact("torchtitan", "torchtitan")


class LightningAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return any(name in sys.modules for name in _LIGHTNING)

    def is_redirected(self, chunk: nn.Module) -> bool:
        """DDP and FSDP need `training_step` to run as `forward`."""
        forward = getattr(vars(chunk).get("forward"), "__qualname__", "")
        return forward.startswith("_ForwardRedirection.") or super().is_redirected(chunk)

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        writers = super().checkpoint_writers()
        for name in _LIGHTNING:
            writers += attributes_of(name, "Trainer", "save_checkpoint")
            writers += attributes_of(
                f"{name}.callbacks", "ModelCheckpoint", "_remove_checkpoint", "_link_checkpoint"
            )
        return writers

    def data_settings(self) -> dict[str, object]:
        settings = super().data_settings()
        for trainer in (t for name in _LIGHTNING for t in live_instances(name, "Trainer")):
            replaces = (
                trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler
            )
            settings["Lightning's use_distributed_sampler"] = (
                "in effect" if replaces else "of no effect"
            )
            if size := getattr(trainer.train_dataloader, "batch_size", None):
                key = "batch_size x devices x accumulate_grad_batches"
                settings[key] = size * trainer.world_size * trainer.accumulate_grad_batches
        return settings


class HuggingFaceAdapter(Adapter):
    @classmethod
    def applies(cls) -> bool:
        return "transformers" in sys.modules or "accelerate" in sys.modules

    def is_by_product(self, result: object) -> bool:
        """Its models fill a key-value cache as they train, unless they recompute."""
        is_cache = is_instance(result, "transformers.cache_utils", "Cache")
        return (is_cache and torch.is_grad_enabled()) or super().is_by_product(result)

    def stepping_optimizer(self, optimizer: Any) -> Any:
        is_wrapper = is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer")
        return super().stepping_optimizer(optimizer.optimizer if is_wrapper else optimizer)

    def output_layer(self, chunk: nn.Module, vocabulary: int) -> tuple[nn.Module, int] | None:
        head = getattr(chunk, "get_output_embeddings", lambda: None)()
        return super().output_layer(chunk if head is None else head, vocabulary)

    def checkpoint_writers(self) -> list[tuple[object, str]]:
        return [
            *attributes_of("transformers.trainer", "Trainer", "_save_checkpoint", "save_model"),
            *attributes_of("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
            *attributes_of("peft.peft_model", "PeftModel", "save_pretrained"),
            *attributes_of("accelerate.accelerator", "Accelerator", "save_state", "save_model"),
            *super().checkpoint_writers(),
        ]

    def data_settings(self) -> dict[str, object]:
        settings = super().data_settings()
        for args in (trainer.args for trainer in live_instances("transformers.trainer", "Trainer")):
            key = "per_device_train_batch_size x devices x gradient_accumulation_steps"
            settings[key] = (
                args.train_batch_size * args.world_size * args.gradient_accumulation_steps
            )
            settings |= {"seed": args.seed, "data_seed": args.data_seed}
        return settings

    def facts(self, model: TracedModel) -> dict[str, str]:
        own = version_fact("transformers", "transformers") if "transformers" in sys.modules else {}
        return super().facts(model) | own
