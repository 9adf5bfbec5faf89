"""Exports MobileNetV2 and ResNet-18 from PyTorch into a folder, with both of its exporters.

The `readers` benchmark runs it in an environment of its own. The networks are those of host/networks/zoo.py.
"""

import sys
from pathlib import Path

import torch
from torch import nn


def unit(source, channels, kernel=1, stride=1, groups=1, activation=None):
    conv = nn.Conv2d(source, channels, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), *([activation()] if activation else []))


class Sum(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def head(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(channels, 1000), nn.Softmax(-1)


def mobilenet_v2():
    layers, source = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, channels, blocks, stride in stages:
        for block in range(blocks):
            hidden = source * expansion
            widen = [unit(source, hidden, activation=nn.ReLU6)] * (expansion > 1)
            filtered = unit(hidden, hidden, 3, 1 if block else stride, hidden, nn.ReLU6)
            body = nn.Sequential(*widen, filtered, unit(hidden, channels))
            layers.append(Sum(body, nn.Identity()) if block else body)
            source = channels
    return nn.Sequential(*layers, unit(320, 1280, activation=nn.ReLU6), *head(1280))


def resnet_18():
    layers, source = [unit(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // source
        body = nn.Sequential(unit(source, channels, 3, stride, activation=nn.ReLU), unit(channels, channels, 3))
        layers += [Sum(body, unit(source, channels, 1, stride) if stride > 1 else nn.Identity()), nn.ReLU()]
        source = channels
    return nn.Sequential(*layers, *head(512))


if __name__ == "__main__":
    folder, image = Path(sys.argv[1]), torch.rand(1, 3, 224, 224)
    for name, network in (("mobilenet-v2", mobilenet_v2().eval()), ("resnet-18", resnet_18().eval())):
        torch.onnx.export(network, (image,), folder / f"{name}.dynamo.onnx", verbose=False)
        batched = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}
        torch.onnx.export(network, (image,), folder / f"{name}.traced.onnx", dynamo=False, **batched)
