"""Runs a small Llama on whole sequences, as a trainer does, or token by token with a cache.

ttrace check --reference 'python decoding.py full' --candidate 'python decoding.py decode'
"""

import argparse
import itertools

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mode", choices=["full", "decode", "generate"])
parser.add_argument("--bug", choices=["positions", "mask"])
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--prompt", type=int, default=4)
parser.add_argument("--length", type=int, default=10, help="where `decode` stops")
parser.add_argument("--padded", action="store_true", help="the second prompt is shorter")
a = parser.parse_args()

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    attn_implementation=a.attention,
    eos_token_id=None,
)
model = LlamaForCausalLM(config).eval()
ids = torch.randint(1, 128, (2, 10))
mask = torch.ones_like(ids)
if a.padded:
    ids[1, :2] = mask[1, :2] = 0
positions = (mask.cumsum(1) - 1).clamp(min=0)

with torch.no_grad():
    if a.mode == "full":
        model(ids, mask, positions, use_cache=False)
    elif a.mode == "generate":  # It is made to sample the same tokens.
        model.generate(
            ids[:, : a.prompt],
            attention_mask=mask[:, : a.prompt],
            max_length=10,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
        )
    else:
        cache = DynamicCache(config=config)
        for begin, end in itertools.pairwise([0, *range(a.prompt, a.length + 1)]):
            late = begin > 0
            seen = torch.ones_like(mask) if late and a.bug == "mask" else mask
            now = positions[:, begin:end] - int(late and a.bug == "positions")
            model(ids[:, begin:end], seen[:, :end], now, past_key_values=cache)
