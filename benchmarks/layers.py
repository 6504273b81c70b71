"""The convolutions that the benchmarks measure."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Layer:
    x: tuple
    w: tuple
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    dtype: str = "float32"
    channels_last: bool = True

    def __str__(self):
        text = f"{'x'.join(map(str, self.w[2:]))} {self.x[1]}>{self.w[0]}, {'x'.join(map(str, self.x[2:]))}"
        extras = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups, "batch": self.x[0]}
        return text + "".join(f", {name} {number}" for name, number in extras.items() if number > 1)

    @property
    def groups(self):
        return self.x[1] // self.w[1]

    @property
    def y(self):
        spans = (self.dilation * (taps - 1) + 1 for taps in self.w[2:])
        sizes = ((size + 2 * self.padding - span) // self.stride + 1 for size, span in zip(self.x[2:], spans))
        return (self.x[0], self.w[0], *sizes)

    @property
    def flop(self):
        return 2 * math.prod(self.y) * math.prod(self.w[1:])

    @property
    def geometry(self):
        return {name: [getattr(self, name)] * (len(self.x) - 2) for name in ("padding", "stride", "dilation")}

    def strides(self, dims):
        order = [0, *range(2, len(dims)), 1] if self.channels_last else list(range(len(dims)))
        return [math.prod(dims[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(dims))]


def square(batch, channels, size, filters, taps, stride=1, groups=1, **rest):
    return Layer((batch, channels, size, size), (filters, channels // groups, taps, taps), stride, taps // 2, **rest)


def resnet50(batch, **changes):
    """The 23 different convolutions of ResNet-50 v1.5."""
    layers, channels, size = [square(batch, 3, 224, 64, 7, 2)], 64, 56
    for inner, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [square(batch, channels, size, inner, 1), square(batch, inner, size, inner, 3, stride)]
        layers += [square(batch, channels, size, 4 * inner, 1, stride)]
        channels, size = 4 * inner, size // stride
        layers += [square(batch, inner, size, channels, 1), square(batch, channels, size, inner, 1)]
        layers += [square(batch, inner, size, inner, 3)]
    return [replace(layer, **changes) for layer in dict.fromkeys(layers)]


# Layers that other libraries run on naive kernels. The large ones are cut to a size that suits a few cores.
AWKWARD = [
    Layer((2, 512, 1024), (512, 512, 3), dilation=3, dtype="bfloat16", channels_last=False),
    square(32, 192, 14, 192, 3, groups=192, dtype="float16"),
    square(32, 192, 14, 192, 7, groups=192, dtype="float16"),
    Layer((1, 96, 6, 32, 54), (96, 96, 3, 3, 3), dtype="float16"),
    square(1, 256, 64, 256, 3, dtype="bfloat16", channels_last=False),
]

# Shapes from other networks.
OTHERS = [
    square(4, 48, 75, 96, 3),
    square(2, 160, 33, 320, 3),
    square(3, 80, 45, 200, 1),
    square(16, 768, 17, 192, 1),
    square(4, 32, 61, 72, 5),
    square(4, 96, 37, 144, 3, stride=2),
    square(4, 3, 299, 32, 3, stride=2),
    square(8, 144, 56, 144, 3, groups=144),
    square(8, 240, 28, 240, 5, stride=2, groups=240),
    square(8, 256, 28, 256, 3, groups=32),
]
