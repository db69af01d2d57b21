"""Tiny configurations of Hugging Face architectures. Importing this does not import torch."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`task` chooses the head and the data, and `pad` is the side that takes padding, if any."""

    kind: str
    task: str
    pad: str
    config: dict[str, Any]
    sdpa: bool = True  # Whether it has SDPA beside its eager attention.
    unused_parameters: bool = False  # DDP must be told of them.


VOCABULARY, CLASSES = 97, 5
PAD, START, END, MASK, IMAGE, IMAGE_START, IMAGE_END, FIRST_WORD = range(8)
PIXELS, PATCH = 16, 4
MEL_BINS, MEL_FRAMES = 8, 20

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
STACK = {"hidden_size": 32, "num_hidden_layers": 2}
HEADS = STACK | {"num_attention_heads": 4}
BLOCKS = HEADS | {"intermediate_size": 48}
TEXT = TOKENS | BLOCKS
GROUPED = TEXT | {"num_key_value_heads": 2}
POSITIONS = {"max_position_embeddings": 32}
ROUTED = {"num_experts_per_tok": 2}
IMAGES = {"image_size": PIXELS, "patch_size": PATCH}
LABELS = {"num_labels": CLASSES}
TWO_STACKS = TOKENS | {"d_model": 32, "decoder_start_token_id": START}
for side in ("encoder", "decoder"):
    TWO_STACKS |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}

# fmt: off
ARCHITECTURES = {
    "llama": Architecture("decoder", "causal", "left", GROUPED),
    "gpt2": Architecture("decoder", "causal", "right", TOKENS | HEADS | POSITIONS),
    "gemma3_text": Architecture("decoder", "causal", "left", GROUPED | {
        "head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"],
    }),
    "gpt_neox": Architecture("decoder", "causal", "right", TEXT),
    "bloom": Architecture("decoder", "causal", "left", TOKENS | HEADS, sdpa=False),
    "opt": Architecture("decoder", "causal", "right", TOKENS | HEADS | POSITIONS | {"ffn_dim": 48}),
    "bert": Architecture("encoder", "masked", "right", TEXT | POSITIONS),
    "modernbert": Architecture("encoder", "masked", "right", TEXT | {
        "local_attention": 6, "cls_token_id": START, "sep_token_id": END,
    }),
    "deberta-v2": Architecture("encoder", "masked", "right", TEXT | POSITIONS | {
        "relative_attention": True, "pos_att_type": ["p2c", "c2p"],
    }, sdpa=False),
    "t5": Architecture("encoder-decoder", "translation", "right", TOKENS | {
        "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": START,
    }),
    "bart": Architecture("encoder-decoder", "translation", "right", TWO_STACKS | POSITIONS),
    "vit": Architecture("vision", "image", "", BLOCKS | IMAGES | LABELS),
    "swin": Architecture("vision", "image", "", LABELS | {
        "image_size": PIXELS, "patch_size": 2, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4,
    }),
    "convnext": Architecture("vision", "image", "", IMAGES | LABELS | {
        "num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1],
    }, sdpa=False),
    "whisper": Architecture("speech", "transcription", "right", TWO_STACKS | {
        "num_mel_bins": MEL_BINS, "max_source_positions": MEL_FRAMES // 2, "max_target_positions": 32,
    }),
    # With the default group norm, its features would depend on the amount of padding.
    "wav2vec2": Architecture("speech", "ctc", "right", TEXT | {
        "conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2], "feat_extract_norm": "layer",
        "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0,
        "ctc_loss_reduction": "mean",
    }),
    "llava": Architecture("multimodal", "caption", "right", {
        "text_config": GROUPED | {"model_type": "llama"},
        "vision_config": BLOCKS | {"model_type": "clip_vision_model", "image_size": PIXELS, "patch_size": PIXELS // 2},
        "image_token_index": IMAGE, "image_seq_length": 4,
    }, unused_parameters=True),
    "qwen2_vl": Architecture("multimodal", "patch caption", "left", {
        "text_config": GROUPED | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "patch_size": PATCH},
        "image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END,
    }),
    "mixtral": Architecture("MoE", "causal", "left", GROUPED | ROUTED | {"num_local_experts": 4}),
    "qwen3_moe": Architecture("MoE", "causal", "right", GROUPED | ROUTED | {"num_experts": 4, "moe_intermediate_size": 16}),
    "deepseek_v3": Architecture("MoE", "causal", "right", TEXT | ROUTED | {
        "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16, "first_k_dense_replace": 1,
        "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8,
    }),
    "mamba": Architecture("state-space", "causal", "left", TOKENS | STACK | {"state_size": 8}, sdpa=False),
    "mamba2": Architecture("state-space", "causal", "right", TOKENS | STACK | {
        "state_size": 8, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8,
    }, sdpa=False),
    "jamba": Architecture("state-space", "causal", "left", GROUPED | ROUTED | {
        "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8,
    }),
    "lfm2": Architecture("state-space", "causal", "left", GROUPED | {
        "layer_types": ["conv", "full_attention"], "block_multiple_of": 16,
    }),
}
# fmt: on
