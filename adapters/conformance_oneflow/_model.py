"""ResNet-50 from OneFlow's layers, with torchvision's names. It has no model zoo."""

from collections.abc import Callable
from typing import Any

from conformance import Setup
from conformance_oneflow._libraries import flow
from conformance_oneflow._network import Network

nn: Any = flow.nn
Tap = Callable[[str, Any], Any]
"""Is shown each layer's name and output, and returns the output."""


def _conv(wide: int, out: int, size: int, stride: int = 1) -> Any:
    return nn.Conv2d(wide, out, size, stride=stride, padding=size // 2, bias=False)


def _norm(width: int, setup: Setup) -> Any:
    return nn.BatchNorm2d(width, eps=setup.bn_eps, momentum=setup.bn_momentum)


def _through(module: Any, at: str, names: tuple[str, ...], x: Any, tap: Tap) -> Any:
    for name in names:
        x = tap(at + name, getattr(module, name)(x))
    return x


class _AverageOfChannelsLast(nn.Module):
    """OneFlow's adaptive pool takes only NCHW."""

    def forward(self, x: Any) -> Any:
        return x.mean(dim=(1, 2), keepdim=True)


class Bottleneck(nn.Module):
    def __init__(self, at: str, wide: int, narrow: int, stride: int, setup: Setup) -> None:
        super().__init__()
        self.at = at
        out = 4 * narrow
        self.conv1, self.bn1 = _conv(wide, narrow, 1), _norm(narrow, setup)
        self.conv2, self.bn2 = _conv(narrow, narrow, 3, stride), _norm(narrow, setup)
        self.conv3, self.bn3 = _conv(narrow, out, 1), _norm(out, setup)
        self.relu1, self.relu2, self.relu3 = nn.ReLU(), nn.ReLU(), nn.ReLU()
        self.projects = wide != out
        if self.projects:
            self.downsample = nn.ModuleList([_conv(wide, out, 1, stride), _norm(out, setup)])

    def forward(self, x: Any, tap: Tap) -> Any:
        branch = ("conv1", "bn1", "relu1", "conv2", "bn2", "relu2", "conv3", "bn3")
        y = _through(self, self.at, branch, x, tap)
        if self.projects:
            x = _through(self.downsample, f"{self.at}downsample.", ("0", "1"), x, tap)
        return _through(self, self.at, ("relu3",), tap(f"{self.at}add", y + x), tap)


class ResNet50(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.conv1, self.bn1, self.relu = _conv(3, 64, 7, 2), _norm(64, setup), nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        wide = 64
        for stage, count in enumerate((3, 4, 6, 3), start=1):
            narrow, blocks = 32 * 2**stage, []
            for index in range(count):
                stride = 2 if stage > 1 and index == 0 else 1
                blocks.append(Bottleneck(f"layer{stage}.{index}.", wide, narrow, stride, setup))
                wide = 4 * narrow
            setattr(self, f"layer{stage}", nn.ModuleList(blocks))
        self.avgpool = (
            _AverageOfChannelsLast() if setup.channels_last else nn.AdaptiveAvgPool2d((1, 1))
        )
        self.fc = nn.Linear(wide, setup.classes)

    def forward(self, x: Any, tap: Tap) -> Any:
        x = _through(self, "", ("conv1", "bn1", "relu", "maxpool"), x, tap)
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            for block in stage:
                x = block(x, tap)
        return tap("fc", self.fc(flow.flatten(tap("avgpool", self.avgpool(x)), 1)))


def make_model(setup: Setup) -> Any:
    return ResNet50(setup) if setup.model == "resnet50" else Network(setup)
