"""Fine-tunes distilgpt2 on 4 rows of 128 tokens. Prints each step's seconds, and peak memory."""

import json
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
seconds, losses = [], []
for _ in range(int(sys.argv[1])):
    start, tokens = time.process_time(), torch.randint(50257, (4, 128))
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    seconds.append(time.process_time() - start)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(json.dumps({"seconds": seconds, "losses": losses, "GiB": peak}))
