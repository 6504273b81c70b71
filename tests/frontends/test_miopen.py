"""MIOpenDriver lines: finding them in logs, their flags, and the problems that they stand for."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import strategies as st

import dnnjit
from dnnjit import GraphError, NotSupportedError, data_type
from dnnjit.frontends.miopen.flags import COMMANDS, FLAGS
from dnnjit.graph.verification import Trial
from dnnjit.interop.miopen import find_commands, problems
from tests.sweeps import drawn

LINE = "convfp16 -n 2 -c 4 -H 9 -W 7 -k 6 -y 3 -x 1 -p 1 -u 2 -F 1"


def only(line, **changes):
    (problem,) = problems(line, **changes)
    return problem.graph


def dims(g, *names):
    return [g.find_tensor(name).get_dim() for name in names]


def evaluated(g):
    """The inputs and the reference's outputs by name, in float64."""
    trial = Trial(g)
    values = {**trial.inputs, **{tensor: estimate.value for tensor, estimate in trial.expected.items()}}
    return {tensor.get_name(): array.astype(np.float64) for tensor, array in values.items()}


@pytest.mark.parametrize(
    "text",
    [
        f"./bin/MIOpenDriver {LINE}\r\n",
        f"\ufeff{LINE}",
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {LINE}",
        f"[rank3]: 2026-01-02 10:11:12 \x1b[32mMIOpen(HIP): Command\x1b[0m ./bin/MIOpenDriver {LINE}\x1b[0m",
        f'"C:\\Program Files\\AMD\\MIOpenDriver.exe"\t{LINE}',
        f"$ MIOPEN_FIND_MODE=1 MIOpenDriver {LINE} 2>&1 | tee out.log",
        f"MIOpenDriver {LINE}  # the first layer",
        f'{{"time": 3, "message": "./bin/MIOpenDriver {LINE}", "level": 5}}',
        f'17,"MIOpenDriver {LINE}",0.25',
        "MIOpenDriver " + LINE.replace(" -H", " \\\n    -H"),
        "MIOpenDriver " + LINE.replace("-H 9", "'-H' \"9\""),
    ],
)
def test_a_command_is_found_however_it_was_pasted(text):
    noise = ["MIOpenDriver commands of a network", "", "conv layers follow", f"# MIOpenDriver {LINE}", "loss - 0.25"]
    assert list(find_commands([*noise, *text.split("\n"), "MIOpenDriver --version"])) == [(6, LINE)]


HEAD, TAIL = "conv -n 4 -c 8 -H 14 -W 14", "-k 16 -y 1 -x 1 -F 1"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        *(f"MIOpenDriver {HEAD}{mark}\n    {TAIL}" for mark in ("", " \\", " `", " ^", " \\ ", "  # x", " \\ # x")),
        f"{HEAD}\n-k 16\n\t-y 1 -x\n1 -F 1",
        f"{HEAD} \\\n  # the filter \\\n\n  {TAIL}",
        f"$ MIOpenDriver {HEAD} \\\n> {TAIL}",
        f"PS C:\\> .\\MIOpenDriver.exe {HEAD} `\n>> {TAIL}",
        f"C:\\>MIOpenDriver {HEAD} ^\nMore? {TAIL}",
        f"[rank0] 10:11:59 MIOpenDriver {HEAD}\n[rank0] 10:12:00     {TAIL}",
        f"web-1  | MIOpenDriver {HEAD} \\\nweb-1  |   {TAIL}",
        f"MIOpenDriver {HEAD} 2>&1 >out.log {TAIL}",
        f"MIOpenDriver {HEAD} {TAIL} | tee \\\n  -a out.log",
        f"Run `MIOpenDriver {HEAD} {TAIL}`\n- then -n 3 more",
        f"srun -n 1 MIOpenDriver {HEAD} {TAIL}\nsrun -n 1 hostname\n-rw-r--r-- 1 x\n-- done\n-----\npython -m x",
        f"# C:\\logs\\\nC:\\logs\\\n{HEAD} {TAIL}",
        json.dumps({"log": f"./bin/MIOpenDriver {HEAD}\t{TAIL}\r\n", "time": "2026-01-02"}),
        "\n".join(json.dumps({"log": f"{x}\n", "stream": "stderr"}) for x in (f"MIOpenDriver {HEAD} \\", f" {TAIL}")),
        json.dumps({"log": json.dumps({"message": f"\x1b[1mMIOpenDriver {HEAD}\n {TAIL}\x1b[0m\nloss 3"}) + "\n"}),
        "10:11 INFO " + repr({"lr": 0.1, "message": f"MIOpenDriver {HEAD} {TAIL}\n"}),
        f"{{'run': 'a'}} MIOpenDriver {HEAD} {TAIL}",
    ],
)
def test_a_command_is_whole_however_it_was_continued_or_logged(text, newline):
    lines = f"{text}\nMIOpenDriver {LINE}\n".replace("\n", newline).splitlines()
    assert [command for _, command in find_commands(lines)] == [f"{HEAD} {TAIL}", LINE]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        *((f" {mark}\n", "cut short") for mark in "\\`^"),
        (f" \\\nMIOpenDriver {LINE}", "cut short"),
        (f" ` {TAIL}", "expected a flag, not '`'"),
        (" -k 1\n6 -y 1", "expected a flag, not '6'"),
        ("\n  \u2013k 16", "expected a flag"),
        ("\n  --out_chanels 16", "did you mean --out_channels"),
    ],
)
def test_a_command_that_cannot_be_made_whole_is_refused(rest, message):
    with pytest.raises(GraphError, match=message):
        problems(f"MIOpenDriver {HEAD}{rest}")


def test_long_short_and_repeated_flags_agree():
    long = "convfp16 --batchsize 9 --in_channels=4 --in_h 9 --in_w 7 --out_channels 6 --fil_w 1 --pad_h 1 --forw 1"
    depth = "--conv_stride_d 0 --dilation_d 0 -$ 0 -\\! 1"
    g = only(f"{long} {depth} --conv_stride_h 2 -n 2 -t 1 -S GemmFwd1x1_0_1 -s 1")
    assert g.key() == only(LINE).key()
    assert dims(g, "x", "w", "y") == [[2, 4, 9, 7], [6, 4, 3, 1], [2, 6, 5, 7]]
    assert g.find_tensor("y").get_data_type() is data_type.HALF


@pytest.mark.parametrize(
    ("line", "directions", "x"),
    [
        ("conv", ["Forward", "Backward Data", "Backward Weights"], [100, 3, 32, 32]),
        ("conv -F 5 -b 1 -_ 3", ["Forward", "Backward Weights", "Backward Bias"], [100, 3, 32, 32, 32]),
        ("bnorm", ["Forward"], [32, 3, 32, 32]),
        ("bnorm -b 1 -D 5", ["Backward"], [32, 3, 5, 32, 32]),
        ("prelu", ["Forward"], [256, 4, 1, 1, 8723]),
        ("prelufp32 --input {2,3,4} --weight {3} -F 2", ["Backward"], [2, 3, 4]),
        ("activ", ["Forward", "Backward"], [100, 3, 32, 32]),
        ("pool", ["Forward", "Backward"], [100, 3, 32, 32]),
        ("pool -n 2 -c 5 -H 6 -W 7 -F 1", ["Forward"], [2, 5, 6, 7]),
        ("poolfp16 -M 0 --input 2x3x8x8,192x64x8x1 -F 2", ["Backward"], [2, 3, 8, 8]),
        ("CBAInfer", ["Forward"], [32, 3, 32, 32]),
    ],
)
def test_defaults_and_directions(line, directions, x):
    made = problems(line)
    assert [problem.direction for problem in made] == directions
    assert dims(made[0].graph, "x") == [x]


def test_each_layout_is_independent_until_one_is_given_for_all():
    def channel_strides(g):
        return [g.find_tensor(name).get_stride()[1] for name in "xwy"]

    assert channel_strides(only(f"{LINE} --out_layout NHWC", fuse=["bias", "relu"])) == [63, 3, 1]
    assert channel_strides(only(f"{LINE} -I NHWC")) == [1, 3, 35]
    assert channel_strides(only(LINE, layout="NHWC")) == [1, 1, 1]
    assert channel_strides(only(f"{LINE} -O NHWC", layout="nchw")) == [63, 3, 35]


def test_steps_follow_the_forward_pass_alone():
    forward, data, _ = problems(f"{LINE} -F 0", batch=5, fuse=["bias", "residual", "relu"])
    assert [node.attrs.get("mode") for node in forward.graph._nodes] == [None, "ADD", "ADD", "RELU_FWD"]
    assert len(data.graph._nodes) == 1
    assert dims(data.graph, "dx") == [[5, 4, 9, 7]]


def test_padding_modes_and_pooling_strides():
    assert dims(only("conv -F 1 -n 1 -H 7 -W 8 -y 5 -x 3 -u 2 -p 9 -z same"), "y") == [[1, 32, 4, 8]]
    assert dims(only("conv -F 1 -n 1 -H 7 -W 8 -p 9 -z valid"), "y") == [[1, 32, 5, 6]]
    assert dims(only("pool -F 1 -W 1x1x9x9 -v 2 -u 3"), "y") == [[1, 1, 4, 3]]


@pytest.mark.parametrize("mode", ["conv", "trans -Y 1"])
def test_the_three_directions_are_one_trilinear_form(mode):
    """<y, dy> = <x, dx> = <w, dw> holds only if the gradients are those of the forward pass."""
    rng, given, sums = np.random.default_rng(0), {}, []
    graphs = [p.graph for p in problems(f"conv -n 2 -c 4 -k 6 -g 2 -H 7 -W 5 -u 2 -p 1 -j 2 -m {mode}")]
    for g, name in ((graphs[0], "x"), (graphs[0], "w"), (graphs[1], "dy")):
        given[name] = rng.integers(-3, 4, g.find_tensor(name).get_dim())
    assert given["dy"].shape == ((2, 6, 4, 1) if mode == "conv" else (2, 6, 14, 9))
    for g, (partner, *inputs) in zip(graphs, (("dy", "x", "w"), ("x", "dy", "w"), ("w", "x", "dy"))):
        (result,) = Trial(g, given={g.find_tensor(name): given[name] for name in inputs}).expected.values()
        sums.append((result.value * given[partner]).sum())
    assert sums[0] == sums[1] == sums[2] != 0


ACTIVATIONS = [
    lambda x: x,
    lambda x: 1 / (1 + np.exp(-x)),
    lambda x: 0.75 * np.tanh(0.5 * x),
    lambda x: np.maximum(x, 0),
    lambda x: np.log1p(np.exp(x)),
    np.abs,
    lambda x: np.maximum(0.5 + 0.75 * x, 0) ** 2.5,
    lambda x: np.clip(x, 0, 0.5),
    lambda x: np.where(x > 0, x, 0.5 * x),
    lambda x: np.where(x > 0, x, 0.5 * np.expm1(x)),
    lambda x: np.clip(x, 0.5, 0.75),
]


@pytest.mark.parametrize("mode", range(len(ACTIVATIONS)))
def test_activations_and_their_gradients(mode):
    ahead, back = (evaluated(p.graph) for p in problems(f"activ -n 2 -H 4 -W 4 -m {mode} -A 0.5 -B 0.75 -G 2.5"))
    f, x = ACTIVATIONS[mode], back.get("x", ahead["x"])  # the identity's gradient does not read x
    np.testing.assert_allclose(ahead["y"], f(ahead["x"]), atol=1e-6)
    np.testing.assert_allclose(back["dx"], back["dy"] * (f(x + 1e-7) - f(x - 1e-7)) / 2e-7, atol=1e-5)


@pytest.mark.parametrize(("mode", "axes"), [(0, (0,)), (1, (0, 2, 3))])
def test_batchnorm_modes_and_epsilon(mode, axes):
    v = evaluated(only(f"bnorm -n 4 -H 2 -W 3 -m {mode} -s 1 -r 1"))
    np.testing.assert_allclose(v["inv_variance"], (v["x"].var(axes, keepdims=True) + 1e-3) ** -0.5, rtol=1e-6)
    assert v["next_running_mean"].shape == v["mean"].shape


@pytest.mark.parametrize(("number", "steps"), [*enumerate(["cbna", "cna", "na", "cn", "cba", "ca", "cb"])])
def test_fusion_modes(number, steps):
    letters = {"conv_fprop": "c", "ADD": "b", "batchnorm_inference_variance_ext": "n", "RELU_FWD": "a"}
    g = only(f"CBAInferfp16 -J {number}")
    assert "".join(letters[node.attrs.get("mode", node.op)] for node in g._nodes) == steps
    assert g.key() == only(f"CBAInferfp16 -F {number}").key()


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("conv --in_chanels 3", GraphError, "conv has no flag '--in_chanels'; did you mean --in_channels"),
        ("conv -n 2 3", GraphError, "expected a flag, not '3'"),
        ("conv -c -k 3", GraphError, r"--in_channels \(-c\) needs a value"),
        ("conv -k", GraphError, r"\(-k\) needs a value"),
        ("conv -n 0", GraphError, r"\(-n\) 0 must be a whole number from 1"),
        ("conv -H 1.5", GraphError, r"\(-H\) 1.5 must be a whole number"),
        ("conv -H 2 -y 5", GraphError, r"\(-y\) 5 spans 5, longer than the input: 2 with --pad_h"),
        ("conv -c 6 -g 4", GraphError, r"\(-g\) 4 does not divide --in_channels \(-c\) 6"),
        ("conv -I CHWN", GraphError, r"\(-I\) CHWN must be one of NCHW"),
        ("conv -m trans -Y 1", GraphError, r"\(-Y\) 1 must be a whole number from 0 to 0"),
        ("conv -Z 1", NotSupportedError, r"--tensor_vect \(-Z\) is '1'"),
        ("conv --in_data x.bin", NotSupportedError, "--in_data"),
        ("bnorm -n 1", GraphError, r"\(-n\) 1.*only 1 value"),
        ("bnorm -B 0.5", NotSupportedError, "--beta"),
        ("prelu -D 2x3 -P 2", GraphError, r"\(-P\) 2 must be 1 or the second size"),
        ("pool -W 2x3x", GraphError, r"\(-W\) 2x3x must be"),
        ("pool -p 3", GraphError, r"\(-p\) 3 must be smaller than --win_h"),
        ("convfp61 -n 1", GraphError, "did you mean convfp16"),
        ("softmaxfp16 -n 1", NotSupportedError, "no softmaxfp16 command"),
        ("", GraphError, "empty"),
    ],
)
def test_a_bad_line_names_its_flag(line, error, message):
    with pytest.raises(error, match=message):
        problems(line)


VALUES = [
    "0",
    "1",
    "2",
    "3",
    "7",
    "-1",
    "2147483647",
    "9" * 5000,
    "nan",
    "1e3",
    "²",
    "x",
    "NHWC",
    "trans",
    "same",
    "avg",
]
VALUES += ["4", "2x3", "1x2x3x4x5,NDHWC", "2x2x2x2,0x0x0x0", "{}", "{2,0}", "0x1"]


@drawn(80, 500, st.sampled_from(list(COMMANDS)), st.data())
def test_any_line_gives_graphs_or_a_dnnjit_error(name, data):
    pairs = st.tuples(st.sampled_from(list(FLAGS[COMMANDS[name][0]])), st.sampled_from(VALUES))
    with contextlib.suppress(dnnjit.Error):
        made = problems(" ".join([name, *(" ".join(pair) for pair in data.draw(st.lists(pairs, max_size=3)))]))
        assert made


def test_every_public_line_is_one_problem_with_the_sizes_it_states(test_data):
    count = 0
    for path in (test_data / "miopen_commands").iterdir():
        for _, line in find_commands(path.read_text().splitlines()):
            flags, count = dict(zip(line.split()[1::2], line.split()[2::2])), count + 1
            x = [int(flags[f"--{flag}"]) for flag in ("batchsize", "in_channels", "in_h", "in_w")]
            assert dims(only(line), "dx" if flags["--forw"] == "2" else "x") == [x]
    assert count == 418
