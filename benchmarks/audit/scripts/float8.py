"""torchao's float8 training, emulated without a GPU: ``float8.py RECIPE [bfloat16] [SEED]``."""

import sys
from dataclasses import replace

import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if "bfloat16" in sys.argv else torch.float32
torch.manual_seed(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 0)
layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 16, bias=False)
model = torch.nn.Sequential(*layers).to(DEVICE, DTYPE)
config = replace(Float8LinearConfig.from_recipe_name(sys.argv[1]), emulate=DEVICE == "cpu")
convert_to_float8_training(model, config=config)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(2, 24, 32).to(DEVICE, DTYPE)).float().square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
