"""MIOpenDriver's commands and flags, and one parsed command."""

from __future__ import annotations

import difflib
import enum
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from dnnjit._dtypes import DataType
from dnnjit._errors import GraphError, NotSupportedError

_T = TypeVar("_T")

CUT_SHORT = "\\"  # the last word of a command whose continuation is missing


class Use(enum.Enum):
    READ = enum.auto()
    IGNORED = enum.auto()  # it steers only MIOpen's own search, printing or caching
    FIXED = enum.auto()  # any value but the default would make a problem that dnnjit lacks


@dataclass(frozen=True)
class Flag:
    short: str
    name: str
    default: str
    use: Use

    def __str__(self) -> str:
        return f"--{self.name} (-{self.short})" if self.short else f"--{self.name}"


def _table(read: str, ignored: str = "", fixed: str = "") -> dict[str, Flag]:
    """The flags by each spelling. An entry is `short/long=default`, and a later one takes over a spelling."""
    table = {}
    for use, entries in (
        (Use.IGNORED, f"~/gpubuffer_check Q/use_hip_graph J/use_hip_graph P/printconv {ignored}"),
        (Use.FIXED, fixed),
        (Use.READ, f"i/iter=10 V/verify=1 t/time=0 w/wall=0 {read}"),
    ):
        for entry in entries.split():
            short, name, default = re.split("[/=]", entry + "=")[:3]
            table[f"--{name}"] = Flag(short, name, default, use)
            if short:
                table[f"-{short}"] = table[f"--{name}"]
    return table


_IMAGE = "c/in_channels=3 H/in_h=32 W/in_w=32"
_FILTER = """
    k/out_channels=32 y/fil_h=3 x/fil_w=3 u/conv_stride_h=1 v/conv_stride_w=1 p/pad_h=0 q/pad_w=0 l/dilation_h=1
    j/dilation_w=1 g/group_count=1 z/pad_mode=default I/in_layout f/fil_layout O/out_layout _/spatial_dim=2
    !/in_d=32 @/fil_d=3 #/conv_stride_d=1 $/pad_d=0 ^/dilation_d=1
"""

FLAGS: dict[str, dict[str, Flag]] = {
    "conv": _table(
        f"""F/forw=0 n/batchsize=100 {_IMAGE} {_FILTER} m/mode=conv b/bias=0
        %/trans_output_pad_d=0 Y/trans_output_pad_h=0 X/trans_output_pad_w=0""",
        ignored="s/search S/solution C/verification_cache o/dump_output G/gpualloc N/tuning_policy M/math_type",
        fixed="""r/pad_val=0 Z/tensor_vect=0 L/vector_length=1 U/in_cast_type=-1 T/out_cast_type=-1 R/wei_cast_type=-1
        d/in_data e/weights a/in_bias D/dout_data""",
    ),
    "bnorm": _table(
        f"""F/forw=0 b/back=0 n/batchsize=32 {_IMAGE} D/in_d=0 L/layout m/mode=0 s/save=0 r/run=0 i/iter=1
        f/activ_mode=0 x/activ_alpha=1 y/activ_beta=1 I/inverse_variance=0""",
        ignored="N/tuning_policy",
        fixed="A/alpha=1 B/beta=0",
    ),
    "prelu": _table("F/forw=1 D/input=256x4x1x1x8723 P/NumParameters=1 /weight V/verify=0"),
    "activ": _table(f"F/forw=0 n/batchsize=100 {_IMAGE} m/mode=3 A/alpha=1 B/beta=1 G/gamma=1"),
    "pool": _table(
        # Older releases give the input as separate sizes, with -W for the width.
        f"""F/forw=0 n/batchsize=100 {_IMAGE} D/in_d=32 d/spatial_dim=2 W/input=100x3x32x32,NCHW Z/win_d=3 y/win_h=3
        x/win_w=3 s/pool_stride_d=1 v/pool_stride_h=1 u/pool_stride_w=1 o/pad_d=0 p/pad_h=0 q/pad_w=0 m/mode=max
        z/pad_mode=default""",
        ignored="P/print M/index_position I/index_type l/dump_root",
        fixed="r/pad_val=0 O/output R/dinput /doutput j/in_data k/out_data",
    ),
    "CBAInfer": _table(
        f"""n/batchsize=32 {_IMAGE} {_FILTER} m/activMode=3 M/bnMode=0 A/alpha=1 B/beta=0 G/gamma=1 i/iter=1
        F/fusion_mode=0 J/fusion_mode=0""",
        ignored="s/search D/dot_graph",
        fixed="r/pad_val=0",
    ),
}

_FLOATS = {"": DataType.FLOAT, "fp32": DataType.FLOAT, "fp16": DataType.HALF, "bfp16": DataType.BFLOAT16}
_SUFFIXES = {
    **dict.fromkeys(FLAGS, _FLOATS),
    **dict.fromkeys(("conv", "activ", "pool"), _FLOATS | {"int8": DataType.INT8}),
    "bnorm": _FLOATS | {"fp16fp32": DataType.HALF, "bfp16fp32": DataType.BFLOAT16},
}
COMMANDS = {base + suffix: (base, dtype) for base, types in _SUFFIXES.items() for suffix, dtype in types.items()}

# How the names of MIOpenDriver's other commands begin. A log is full of them, and they are no fault of its author.
_OTHER_COMMANDS = re.compile(
    "adam|addlayernorm|ampadam|cat|ctc|dropout|gemm|getitem|glu|groupnorm|kthvalue|layernorm|lrn|multimarginloss"
    "|reduce|rnn|rope|softmarginloss|softmax|sum|t5layernorm|tensorop|transformersadamw"
)


class OtherCommandError(NotSupportedError):
    """MIOpenDriver has this command, and dnnjit does not."""


def is_command(word: str) -> bool:
    return word in COMMANDS or bool(_OTHER_COMMANDS.match(word))


def _suggestion(word: str, known: Sequence[str]) -> str:
    return "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(word[:100], known, 1, 0.7))


class Command:
    """A command's name and the last value given for each flag. Values are checked as they are read."""

    def __init__(self, words: Sequence[str]) -> None:
        self.name, *rest = words
        if self.name not in COMMANDS:
            if _OTHER_COMMANDS.match(self.name):
                raise OtherCommandError(f"dnnjit has no {self.name} command; it has {', '.join(FLAGS)}")
            hint = _suggestion(self.name, list(COMMANDS)) or f"; dnnjit has {', '.join(FLAGS)}"
            raise GraphError(f"unknown command {reprlib.repr(self.name)}{hint}")
        if rest[-1:] == [CUT_SHORT]:
            raise GraphError("the command is cut short: its last line is marked to go on, and no flags follow")
        self.base, self.dtype = COMMANDS[self.name]
        self._flags = FLAGS[self.base]
        self.given: dict[str, str] = {}
        remaining = iter(rest)
        for word in remaining:
            spelling, equals, value = word.partition("=")
            if not (flag := self._flags.get(spelling)):
                problem = f"{self.base} has no flag" if word.startswith("-") else "expected a flag, not"
                raise GraphError(f"{problem} {reprlib.repr(word)}{_suggestion(spelling, list(self._flags))}")
            value = value if equals else next(remaining, word)
            if value in self._flags:
                raise GraphError(f"{flag} needs a value")
            self.given[flag.name] = value
        for name, value in self.given.items():
            flag = self._flags[f"--{name}"]
            if flag.use is Use.FIXED and self._number_or_nan(name) != float(flag.default or "nan"):
                allowed = f"only {flag.default}" if flag.default else "no value"
                raise NotSupportedError(f"{flag} is {reprlib.repr(value)}, but dnnjit takes {allowed} for it")

    def _number_or_nan(self, name: str) -> float:
        try:
            return float(self.text(name))
        except ValueError:
            return math.nan

    def has(self, name: str) -> bool:
        return f"--{name}" in self._flags

    def text(self, name: str) -> str:
        return self.given.get(name, self._flags[f"--{name}"].default)

    def show(self, name: str) -> str:
        return f"{self._flags[f'--{name}']} {self.text(name)[:60]}"

    def fail(self, name: str, message: str) -> NoReturn:
        raise GraphError(f"{self.show(name)} {message}")

    def integer(self, name: str, least: int = 1, most: int = 2**31 - 1) -> int:
        number = self._number_or_nan(name)
        if not (least <= number <= most and number.is_integer()):
            self.fail(name, f"must be a whole number from {least} to {most}")
        return int(number)

    def number(self, name: str) -> float:
        if not math.isfinite(number := self._number_or_nan(name)):
            self.fail(name, "must be a number")
        return number

    def switch(self, name: str) -> bool:
        return bool(self.integer(name, 0, 1))

    def choice(self, name: str, options: Mapping[str, _T]) -> _T:
        by_lower_case = {key.lower(): option for key, option in options.items()}
        if self.text(name).lower() not in by_lower_case:
            self.fail(name, f"must be one of {', '.join(filter(None, options))}")
        return by_lower_case[self.text(name).lower()]
