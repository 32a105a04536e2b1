"""A right script that meets a real fault of inductor's: see `max_pool_transposed`."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.nn.Parameter(torch.randn(1, 2, 8, 9).transpose(2, 3))
optimizer, pool = torch.optim.SGD([x], 0.1), torch.compile(lambda x: F.max_pool2d(x, (7, 5), 1))
for _ in range(2):
    optimizer.zero_grad()
    pool(x).sum().backward()
    optimizer.step()
