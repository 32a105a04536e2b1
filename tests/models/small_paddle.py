"""The same network in Paddle, with other names for its stem and its head."""

import paddle
from paddle import nn


class Block(nn.Layer):
    def __init__(self, layout):
        super().__init__()
        self.conv = nn.Conv2D(8, 8, 3, padding=1, data_format=layout)
        self.norm, self.act = nn.BatchNorm2D(8, data_format=layout), nn.ReLU6()

    def forward(self, x):
        return nn.functional.relu(x + self.act(3 * self.norm(self.conv(x))))


class Net(nn.Layer):
    def __init__(self, layout="NCHW", head=None):
        super().__init__()
        self.last = layout == "NHWC"
        self.conv = nn.Conv2D(3, 8, 3, 2, 1, bias_attr=False, data_format=layout)
        self.norm = nn.BatchNorm2D(8, data_format=layout)
        self.pool = nn.MaxPool2D(3, 2, 1, data_format=layout)
        self.first, self.second = Block(layout), Block(layout)
        self.scale = self.create_parameter([8])
        self.unused = nn.Linear(3, 5)
        self.top = nn.Sequential(
            nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 10, head)
        )

    def forward(self, x):
        x = x.transpose([0, 2, 3, 1]) if self.last else x
        x = self.second(self.first(self.pool(nn.functional.relu(self.norm(self.conv(x))))))
        return self.top(x.mean([1, 2] if self.last else [2, 3]) * self.scale)


def build():
    return Net()


def channels_last():
    return Net("NHWC")


def slow_head():
    return Net(head=paddle.ParamAttr(learning_rate=0.1))
