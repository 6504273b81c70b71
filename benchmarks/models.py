"""Networks in plain PyTorch, shared by the tests and the benchmarks."""

import torch
from torch import nn
from torch.nn import functional


def conv_norm(inputs, outputs, size, stride=1, groups=1):
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, body, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Sequential(
            *(conv_norm(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else ())
        )

    def forward(self, x):
        return functional.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet(depths, bottleneck, width=64, classes=1000):
    """As torchvision lays it out: a bottleneck strides in its 3x3 convolution."""
    layers, channels = [*conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        inner = width << stage
        outputs = 4 * inner if bottleneck else inner
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                body = [*conv_norm(channels, inner, 1), nn.ReLU(inplace=True), *conv_norm(inner, inner, 3, stride)]
                body += [nn.ReLU(inplace=True), *conv_norm(inner, outputs, 1)]
            else:
                body = [*conv_norm(channels, inner, 3, stride), nn.ReLU(inplace=True), *conv_norm(inner, inner, 3)]
            layers.append(Residual(body, channels, outputs, stride))
            channels = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def resnet18(**options):
    return resnet((2, 2, 2, 2), bottleneck=False, **options)


def resnet50(**options):
    return resnet((3, 4, 6, 3), bottleneck=True, **options)


class InvertedResidual(nn.Module):
    """Expand, filter each channel, squeeze and excite, project."""

    def __init__(self, inputs, hidden, outputs, size, stride):
        super().__init__()
        self.expand = nn.Sequential(
            *conv_norm(inputs, hidden, 1),
            nn.Hardswish(),
            *conv_norm(hidden, hidden, size, stride, groups=hidden),
            nn.Hardswish(),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(hidden, hidden // 4, 1),
            nn.ReLU(),
            nn.Conv2d(hidden // 4, hidden, 1),
            nn.Hardsigmoid(),
        )
        self.project = nn.Sequential(*conv_norm(hidden, outputs, 1))
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x):
        hidden = self.expand(x)
        y = self.project(hidden * self.gate(hidden))
        return x + y if self.has_shortcut else y


MOBILENET_BLOCKS = ((64, 24, 3, 2), (72, 24, 3, 1), (96, 40, 5, 2), (240, 40, 5, 1), (240, 96, 5, 2), (576, 96, 5, 1))


def mobilenet(blocks=MOBILENET_BLOCKS, width=16, classes=1000):
    """Like MobileNetV3. A block is (hidden channels, output channels, filter size, stride)."""
    layers, channels = [*conv_norm(3, width, 3, 2), nn.Hardswish()], width
    for hidden, outputs, size, stride in blocks:
        layers.append(InvertedResidual(channels, hidden, outputs, size, stride))
        channels = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 4 * channels), nn.Hardswish()]
    return nn.Sequential(*layers, *head, nn.Linear(4 * channels, classes))


class UNet(nn.Module):
    """Two levels: one comes back up by a transposed convolution, the other by nearest-neighbour upsampling."""

    def __init__(self, width=32, classes=3):
        super().__init__()

        def block(inputs, outputs, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU())

        self.top, self.middle, self.bottom = block(3, width), block(width, 2 * width, 2), block(2 * width, 4 * width)
        self.transposed = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.middle_up, self.top_up = block(4 * width, width), block(2 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(top)
        bottom = self.bottom(functional.max_pool2d(middle, 2))
        middle = self.middle_up(torch.cat([self.transposed(bottom), middle], 1))
        return self.head(self.top_up(torch.cat([functional.interpolate(middle, scale_factor=2), top], 1)))


def with_random_statistics(model):
    """Untrained normalisation layers do nothing in inference, which would hide their faults."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm):
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.2)
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.2)
                layer.running_var.uniform_(0.5, 1.5)
    return model
