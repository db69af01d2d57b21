# A fully masked row is uniform in eager attention and zero in SDPA, so padded tokens go to other experts.
# The loss and all gradients agree to 1e-6. Qwen3-MoE and DeepSeek-V3 behave alike.
import sys

import torch
import transformers

import ttrace

torch.manual_seed(0)
config = transformers.MixtralConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=4,
    use_cache=False,
)
attention = "sdpa" if "--candidate" in sys.argv else "eager"
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
mask = torch.ones(4, 16, dtype=torch.long)
mask[1, :5] = 0
ids = torch.randint(3, 128, (4, 16)) * mask
labels = ids.clone()
labels[1, :6] = -100
for _ in range(2):
    with ttrace.trace(model, optimizer):
        optimizer.zero_grad()
        model(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
        optimizer.step()
