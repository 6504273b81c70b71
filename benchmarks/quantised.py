"""A 7B model's layers with 4-bit weights on all of this machine's cores, against bfloat16, ONNX Runtime and PyTorch.

python -m benchmarks.quantised [--rows 1 --rows 128] [--block 32] [--dynamic]
"""

import argparse
import functools
import itertools
import math
import statistics

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import dnnjit
from benchmarks.timing import THREADS, keep_freed_memory, race

LAYERS = ((4096, 4096), (4096, 11008), (11008, 4096))  # inputs and outputs
COLD_BYTES = 2**28  # of 4-bit weights that take turns, as a model's do, so that none is found in a cache
PEERS = ("ONNX Runtime", "PyTorch")
CPU = dnnjit.create_handle("cpu")


def each_of(calls):
    return lambda: [call() for call in calls]


def ours(x, codes, scales, block, copies, is_dynamic):
    g = dnnjit.Graph(io_data_type=x.dtype, handle=CPU, is_dynamic_shape_enabled=is_dynamic)
    X, Q, S = g.tensor_like(x), g.tensor(codes.shape, data_type="uint4"), g.tensor_like(scales)
    weights = g.block_scale_dequantize(Q, S, block, zero_point=8)
    Y = g.matmul(X, g.transpose(weights, [1, 0])).set_output(True)
    packed, y = dnnjit.pack_nibbles(codes.numpy()), torch.full((len(x), len(codes)), math.nan, dtype=x.dtype)
    calls = [functools.partial(g.bind({Q: packed.copy(), S: scales.clone()}), {X: x, Y: y}) for _ in range(copies)]
    return lambda: each_of(calls)() and y


def ours_in_bfloat16(x, weights, copies, is_dynamic):
    g = dnnjit.Graph(io_data_type="bfloat16", handle=CPU, is_dynamic_shape_enabled=is_dynamic)
    x, weights, y = x.bfloat16(), weights.bfloat16().T, torch.empty(len(x), len(weights), dtype=torch.bfloat16)
    X, W = g.tensor_like(x), g.tensor_like(weights)
    Y = g.matmul(X, W).set_output(True)
    # A quarter as many have as many bytes, and take four turns.
    calls = [functools.partial(g.bind({W: weights.clone()}), {X: x, Y: y}) for _ in range(copies // 4)]
    return each_of(calls * 4)


def onnx_runtime(x, codes, scales, block, copies, accuracy):
    """Level 1 computes in float32, as dnnjit does. Level 4 rounds the activations to int8."""
    (cols, depth), nodes, weights = codes.shape, [], []
    packed = dnnjit.pack_nibbles(codes.numpy()).reshape(cols, depth // block, block // 2)
    attributes = {"K": depth, "N": cols, "bits": 4, "block_size": block, "accuracy_level": accuracy}
    for at in range(copies):  # Each differs, or they would share their memory.
        weights.append(numpy_helper.from_array(np.roll(packed, at, 0), f"q{at}"))
        weights.append(numpy_helper.from_array(np.roll(scales.numpy(), at, 0), f"s{at}"))
        ports = ["x", f"q{at}", f"s{at}"], [f"y{at}"]
        nodes.append(helper.make_node("MatMulNBits", *ports, domain="com.microsoft", **attributes))
    given, *made = (
        helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in ["x", *(n.output[0] for n in nodes)]
    )
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", [given], made, weights), opset_imports=sets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def pytorch(x, codes, scales, block, copies):
    """In bfloat16, the one type for which its kernel has vector code."""
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
    product = functools.partial(torch.ops.aten._weight_int4pack_mm_for_cpu, x.bfloat16())
    calls = [functools.partial(product, packed.clone(), block, pairs.clone()) for _ in range(copies)]
    return lambda: each_of(calls)()[0]


def measure(rows, depth, cols, block, is_dynamic):
    """Seconds for one layer. Each result is checked against float64."""
    copies = -(-COLD_BYTES // (depth * cols * 2)) * 4 if rows <= 16 else 8
    codes = torch.randint(0, 16, (cols, depth), dtype=torch.uint8)
    scales = (torch.rand(cols, depth // block) / 64).bfloat16().float()
    x, weights = torch.randn(rows, depth).bfloat16().float(), (codes - 8.0) * scales.repeat_interleave(block, 1)
    runners = {
        "dnnjit": ours(x.bfloat16(), codes, scales.bfloat16(), block, copies, is_dynamic),
        "dnnjit in float32": ours(x, codes, scales, block, copies, is_dynamic),
        "ONNX Runtime": onnx_runtime(x, codes, scales, block, copies, 1),
        "PyTorch": pytorch(x, codes, scales, block, copies),
    }
    exact, sizes = x.double() @ weights.double().T, x.double().abs() @ weights.double().abs().T
    for name, run in runners.items():
        y = run()
        if not ((y - exact).abs() <= depth * 2**-24 * sizes + torch.finfo(y.dtype).eps * exact.abs()).all():
            raise SystemExit(f"{name} is wrong at {rows} x {depth} x {cols}")
    runners["rounding"] = onnx_runtime(x, codes, scales, block, copies, 4)
    runners["bfloat16"] = ours_in_bfloat16(x, weights, copies, is_dynamic)
    return {name: seconds / copies for name, seconds in race(runners).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, action="append", help="by default 1 and 128")
    parser.add_argument("--block", type=int, action="append", help="by default 32 and 128")
    parser.add_argument("--layers", type=int, default=len(LAYERS), help=f"only the first few of {LAYERS}")
    parser.add_argument("--dynamic", action="store_true", help="leave the number of rows to run time")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    columns = ["Layer, ms", "Times its bfloat16", *(f"Times {name}" for name in PEERS), "Times ONNX Runtime's int8"]
    print(f"| Rows | Block | Weights | {' | '.join(columns)} |\n|--:|--:|---|{'--:|' * len(columns)}")
    for rows, block in itertools.product(options.rows or (1, 128), options.block or (32, 128)):
        found = []
        for depth, cols in LAYERS[: options.layers]:
            taken = measure(rows, depth, cols, block, options.dynamic)
            narrow, wide = taken["dnnjit"], taken["dnnjit in float32"]  # each against the peers of its own type
            leads = (
                taken["bfloat16"] / narrow,
                taken[PEERS[0]] / wide,
                taken[PEERS[1]] / narrow,
                taken["rounding"] / wide,
            )
            found.append(leads)
            figures = " | ".join(f"{x:.2f}" for x in (narrow * 1e3, *leads))
            print(f"| {rows} | {block} | {depth} to {cols} | {figures} |", flush=True)
        means = " | ".join(f"{statistics.geometric_mean(each):.2f}" for each in zip(*found))
        print(f"| {rows} | {block} | geometric mean | | {means} |", flush=True)


if __name__ == "__main__":
    main()
