"""Fine-tunes a language model. Prints each step's seconds and loss, and the peak memory.

    fine_tuning.py MODEL ROWS TOKENS STEPS [bfloat16] [compiled]

MODEL is a name on Hugging Face, or one of `SIZES` for a Llama with random weights.
"""

import json
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SIZES = {"small": (256, 704, 4, 8, 2, 4096), "1B": (2048, 8192, 16, 32, 8, 128256)}
"""The width, that of the feed-forward layers, the blocks, heads, heads of keys, and vocabulary."""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
name, (rows, length, steps) = sys.argv[1], map(int, sys.argv[2:5])
torch.manual_seed(0)
if name in SIZES:
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = dict(zip([*keys.split(), "vocab_size"], SIZES[name], strict=True))
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, tie_word_embeddings=True))
else:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5)
run = torch.compile(model) if "compiled" in sys.argv else model
clock = time.process_time if DEVICE == "cpu" else time.perf_counter
seconds, losses = [], []
for _ in range(steps):
    start, tokens = clock(), torch.randint(model.config.vocab_size, (rows, length)).to(DEVICE)
    optimizer.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled="bfloat16" in sys.argv):
        loss = run(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.item())
    seconds.append(clock() - start)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
peak = peak if DEVICE == "cpu" else torch.cuda.max_memory_allocated() / 2**30
print(json.dumps({"seconds": seconds, "losses": losses, "GiB": peak}))
