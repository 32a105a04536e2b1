"""Trains for four steps and prints the losses, after making one function of the audit's raise.

broken_audit.py FRAMEWORK [MODULE:ATTRIBUTE]
"""

import importlib
import pkgutil
import sys

framework = importlib.import_module(sys.argv[1])
nn, is_paddle = framework.nn, sys.argv[1] == "paddle"
Function = framework.autograd.PyLayer if is_paddle else framework.autograd.Function


def broken(*_, **__):
    raise LookupError("a planted bug")


class Doubled(Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, dy):
        return 2 * dy


(framework.seed if is_paddle else framework.manual_seed)(0)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4) if is_paddle else nn.BatchNorm1d(4))
if is_paddle:
    optimizer = framework.optimizer.Adam(0.1, parameters=model.parameters())
else:
    optimizer = framework.optim.Adam(model.parameters(), 0.1)

for step in range(4):
    if step == 2 and sys.argv[2:]:
        owner, _, name = sys.argv[2].replace(":", ":.").rpartition(".")
        setattr(pkgutil.resolve_name(owner.replace(":.", ":")), name, broken)
    optimizer.clear_grad() if is_paddle else optimizer.zero_grad()
    hidden = model(framework.randn([8, 4]))
    hidden.register_hook(lambda gradient: 3 * gradient)
    loss = (Doubled.apply(hidden) - framework.randn([8, 4])).square().mean()
    loss.backward()
    trained = (x for x in model.parameters() if x.grad is not None)
    nn.utils.clip_grad_norm_(list(trained) if is_paddle else trained, 0.1)
    optimizer.step()
    print(float(loss.item()).hex())
print(*(x.sum().item() for x in model.state_dict().values()))
