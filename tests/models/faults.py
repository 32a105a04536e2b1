"""The small Paddle network with one thing changed. Each factory's name says what."""

import itertools

import paddle
from paddle import nn
from small_paddle import Net


def changed(**layers):
    model = Net()
    for name, layer in layers.items():
        owner, _, last = name.replace("__", ".").rpartition(".")
        setattr(dict(model.named_sublayers(include_self=True))[owner], last, layer)
    return model


class Steeper(nn.Conv2D):
    def forward(self, x):
        return super().forward(1.01 * x - 0.01 * x.detach())


class Forgetful(nn.BatchNorm2D):
    """It is wrong from the third batch that it trains on after an eval."""

    batches = frozenset()

    def forward(self, x):
        self.batches = self.batches | {float(x.sum())} if self.training else frozenset()
        return super().forward(x) * (1.5 if len(self.batches) > 2 else 1)


class Noisy(nn.Layer):
    def forward(self, x):
        return x + paddle.rand([1])


def eps():
    return changed(second__norm=nn.BatchNorm2D(8, epsilon=1e-3))


def gradient():
    return changed(first__conv=Steeper(8, 8, 3, padding=1))


def relu_for_relu6():
    return changed(second__act=nn.ReLU())


def no_bias():
    return changed(first__conv=nn.Conv2D(8, 8, 3, padding=1, bias_attr=False))


def stride():
    return changed(conv=nn.Conv2D(3, 8, 3, 1, 1, bias_attr=False))


def state():
    return changed(norm=Forgetful(8))


def dropout_rate():
    model = Net()
    model.top[2].p = 0.5
    return model


def dropout_of_rows():
    model = Net()
    model.top[2].axis = 0
    return model


def extra_dropout():
    model = Net()
    linear = model.top[0].forward
    model.top[0].forward = lambda x: nn.functional.dropout(
        linear(x), 0.1, training=model.top[0].training
    )
    return model


def no_dropout():
    model = Net()
    model.top[2] = nn.Identity()
    return model


def no_norm():
    return changed(first__norm=nn.Identity())


def norm_not_called():
    model = Net()
    block = model.first
    block.forward = lambda x: nn.functional.relu(x + block.act(3 * block.conv(x)))
    return model


def extra_activation():
    return changed(first__conv=nn.Sequential(nn.Conv2D(8, 8, 3, padding=1), nn.Softsign()))


def frozen():
    model = Net()
    model.first.conv.weight.stop_gradient = True
    return model


def no_skip():
    model = Net()
    block = model.second
    block.forward = lambda x: nn.functional.relu(block.act(3 * block.norm(block.conv(x))))
    return model


def scale_moved():
    """Right: 3 relu6(x) / 3, with the factor on the other side of the layer."""
    model = Net()
    block = model.second
    block.act = nn.Hardtanh(0, 2)
    block.forward = lambda x: nn.functional.relu(x + 3 * block.act(block.norm(block.conv(x))))
    return model


def extra_layer():
    return changed(pool=nn.Sequential(nn.MaxPool2D(3, 2, 1), nn.Conv2D(8, 8, 5, padding=2)))


def wider():
    return changed(first__conv=nn.Conv2D(8, 8, 5, padding=2))


def always_random():
    return changed(first__act=Noisy())


def grey():
    return changed(conv=nn.Conv2D(1, 8, 3))


def labels():
    model = Net()
    model.forward = lambda x: x.flatten(1).argmax(1)
    return model


def raises():
    return {}["missing"]


def nothing():
    Net()


class Off(nn.Linear):
    """1% too large where `wrong` holds."""

    def forward(self, x):
        return super().forward(x) * (1.01 if self.wrong(self, x) else 1)


def off(wrong):
    model = Net()
    model.top[3] = Off(8, 10)
    model.top[3].wrong = wrong
    return model


def only_in_eval():
    return off(lambda layer, x: not layer.training)


def only_in_float64():
    return off(lambda layer, x: x.dtype == paddle.float64)


def momentum():
    return changed(norm=nn.BatchNorm2D(8, momentum=0.99))


def unrepeatable():
    model, calls = Net(), itertools.count(1)
    model.register_forward_post_hook(lambda _, x, y: y * next(calls))
    return model


def two_outputs():
    model = Net()
    model.register_forward_post_hook(lambda _, x, y: (y, 2 * y))
    return model


def not_finite():
    model = Net()
    model.register_forward_post_hook(lambda _, x, y: y * float("nan"))
    return model
