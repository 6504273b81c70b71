"""What the samples share: their options, signed data in the chosen form, and a run that checks every element."""

import argparse
import math
import sys

import numpy as np

import dnnjit
from dnnjit.graph.verification import Trial


class Sample:
    def __init__(self, description):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--device", help="hip, cuda, cpu or sim:ARCH; a bare ARCH, such as gfx942, only compiles")
        parser.add_argument("--type", choices=["float32", "float16", "bfloat16"], default="float32")
        parser.add_argument("--layout", choices=["NCHW", "NHWC"], default="NCHW")
        options = parser.parse_args()
        self.dtype = dnnjit.data_type(options.type)
        self._is_channels_last = options.layout == "NHWC"
        self._rng = np.random.default_rng(0)
        try:
            self.handle = dnnjit.create_handle(options.device)
        except dnnjit.Error as error:
            parser.error(str(error))

    def image(self, *dims, scale=1.0):
        """An array's dimensions are always N, C, spatial. Only its strides say where the channels are."""
        x = self._rng.choice([-scale, scale], dims) * self._rng.uniform(0.01, 1, dims)
        if self._is_channels_last and len(dims) > 2:
            return np.moveaxis(np.moveaxis(x, 1, -1).astype(self.dtype.numpy, order="C"), -1, 1)
        return x.astype(self.dtype.numpy)

    def weights(self, *dims):
        return self.image(*dims, scale=3 / math.sqrt(math.prod(dims[1:])))

    def per_channel(self, channels, is_positive=False):
        return self._rng.uniform(0.5 if is_positive else -1, 1, (1, channels, 1, 1)).astype(np.float32)

    def run(self, graph, inputs):
        """Build the graph, execute it, and compare it with the float64 reference. Gives the outputs by name."""
        graph.build()
        print(graph.explain())
        if not self.handle.device.can_execute:
            print(f"compiled {sum(len(kernel.binary) for kernel in graph.kernels):,} bytes of code")
            return {}
        trial = Trial(graph, given=inputs)  # its outputs are arrays full of NaN
        graph.execute({**inputs, **trial.outputs})
        print(verdict := trial.check())
        if not verdict.ok:
            sys.exit(1)
        return {tensor.get_name(): array for tensor, array in trial.outputs.items()}
