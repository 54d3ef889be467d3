"""Parsing of the flags of one MIOpenDriver command."""

import difflib
import re
from collections.abc import Sequence

from graphconv.errors import InvalidValueError
from graphconv.graph import DType, TensorDesc
from graphconv.graph.convolution import read_bounded_integers
from graphconv.graph.tensor import Shape

# Keyed by the suffix of the operation's name, as in "convfp16".
_DTYPES = {"": DType.FLOAT32, "fp16": DType.FLOAT16, "bfp16": DType.BFLOAT16, "int8": DType.INT8}
# For each per-axis quantity: the short flags for depth, height and width, and the default value.
_PER_AXIS_FLAGS = {
    "in": ("!HW", 32),
    "fil": ("@yx", 3),
    "conv_stride": ("#uv", 1),
    "pad": ("$pq", 0),
    "dilation": ("^lj", 1),
    "trans_output_pad": ("%YX", 0),
}
# Maps each long flag name to its short name and default value.
_FLAGS = {
    "spatial_dim": ("_", "2"),
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
} | {
    f"{quantity}_{axis}": (short, str(default))
    for quantity, (short_names, default) in _PER_AXIS_FLAGS.items()
    for axis, short in zip("dhw", short_names, strict=True)
}
_UNSUPPORTED_FLAGS = (
    "tensor_vect",
    "vector_length",
    "in_cast_type",
    "wei_cast_type",
    "out_cast_type",
)
# These flags control how MIOpenDriver runs, and do not affect the problem.
_RUN_FLAGS = {
    "iter": "i", "time": "t", "wall": "w", "verify": "V", "verification_cache": "C", "search": "s",
    "solution": "S", "gpualloc": "G", "dump_output": "o", "in_data": "d", "weights": "e",
    "in_bias": "a", "dout_data": "D", "printconv": "P", "pad_val": "r", "math_type": "M",
    "init_output_nan": "N", "tuning_policy": "&", "gpubuffer_check": "~", "use_hip_graph": "J",
}  # fmt: skip
# The flags in which CBAInfer, the fused convolution, differs from conv.
_FUSION_FLAGS = {
    "batchsize": ("n", "32"),
    "in_d": ("!", "1"),
    "fusion_mode": ("FJ", "0"),  # Later releases changed the short name.
    "activMode": ("m", "3"),
    "bnMode": ("M", "1"),
    "alpha": ("A", "1"),
    "beta": ("B", "0"),
    "gamma": ("G", "1"),
    "dot_graph": ("D", ""),
}
_FLAG_PATTERN = re.compile(r"-[^\d-]|--[A-Za-z][\w-]*")
# An unknown flag that matches probably affects the problem, so ignoring it would be unsafe.
_PROBLEM_FLAG_PATTERN = re.compile(
    r"pad|stride|dilation|layout|group|channel|batch|spatial|kernel_size|cast|dtype|data_type"
    r"|^fil|_[dhw]$"
)


class DriverCommand:
    """The flags of one command, by their long names.

    Attributes:
        is_fused: Whether the operation is CBAInfer.
        axis_letters: "hw" or "dhw", the suffixes of the per-axis flags that apply.
        values: The value of each known flag, or its default.
        explicit_flags: The long names of the known flags that the command sets.
        unknown_flags: The flags that were ignored, as the command spells them.
    """

    def __init__(self, operation: str, arguments: Sequence[str]) -> None:
        self.is_fused = operation.startswith("CBAInfer")
        prefix = "CBAInfer" if self.is_fused else "conv"
        if (dtype := _DTYPES.get(operation.removeprefix(prefix))) is None:
            supported = ", ".join(prefix + suffix for suffix in _DTYPES)
            raise InvalidValueError(f"{operation!r} is not supported; use {supported}")
        self.dtype = dtype
        flags = {name: (short, "") for name, short in _RUN_FLAGS.items()} | _FLAGS
        if self.is_fused:
            flags |= _FUSION_FLAGS
        self.values = {name: default for name, (_, default) in flags.items()}
        self.explicit_flags: set[str] = set()
        self.unknown_flags: list[str] = []
        names = {
            f"-{short}": name for name, (short_names, _) in flags.items() for short in short_names
        }
        self._parse_arguments(arguments, names | {f"--{name}": name for name in flags})
        for name in _UNSUPPORTED_FLAGS:
            if self.values[name] != _FLAGS[name][1]:
                raise InvalidValueError(f"--{name} {self.values[name]} is not supported")
        self.axis_letters = "dhw"[-int(self.get_choice("spatial_dim", "2", "3")) :]

    def _parse_arguments(self, arguments: Sequence[str], names: dict[str, str]) -> None:
        for index in range(0, len(arguments), 2):
            flag, *value = arguments[index : index + 2]
            if not _FLAG_PATTERN.fullmatch(flag := flag.replace("\\", "")):
                raise InvalidValueError(
                    f"{flag[:40]!r} is not a flag of MIOpenDriver; separate each flag from its "
                    "value with a space, as in -n 8"
                )
            if not value or _FLAG_PATTERN.fullmatch(value[0]):
                raise InvalidValueError(f"{flag} has no value")
            if name := names.get(flag):
                self.values[name] = value[0]
                self.explicit_flags.add(name)
            else:
                self.unknown_flags.append(flag)
        for flag in self.unknown_flags:
            _check_flag_is_ignorable(
                flag, [name for name in _FLAGS if name not in self.explicit_flags]
            )

    def get_choice(self, name: str, *allowed: str) -> str:
        if (value := self.values[name]) not in allowed:
            raise InvalidValueError(f"--{name} is {value!r}; use one of {', '.join(allowed)}")
        return value

    def get_integer(self, name: str) -> int:
        # MIOpenDriver parses invalid text as 0, which would hide a typo.
        if not re.fullmatch(r"[+-]?\d{1,18}", value := self.values[name]):
            raise InvalidValueError(f"--{name} is {value[:40]!r}; use an integer")
        return int(value)

    def get_float(self, name: str) -> float:
        try:
            return float(self.values[name])
        except ValueError:
            raise InvalidValueError(f"--{name} is {self.values[name]!r}; use a number") from None

    def get_size(self, name: str, minimum: int = 1) -> int:
        return read_bounded_integers(minimum, self.get_integer(name), f"--{name}")[0]

    def get_sizes(self, quantity: str, minimum: int = 1) -> Shape:
        return tuple(self.get_size(f"{quantity}_{axis}", minimum) for axis in self.axis_letters)

    def make_tensor(self, role: str, shape: Shape, dtype: DType) -> TensorDesc:
        """Return a dense tensor in the layout of `--<role>_layout`. `role` is in, fil or out."""
        letters = f"NC{self.axis_letters.upper()}"
        layout = self.values[f"{role}_layout"].upper() or letters
        if sorted(layout) != sorted(letters):
            raise InvalidValueError(
                f"--{role}_layout is {layout!r}; use an order of {letters}, such as N{letters[2:]}C"
            )
        return TensorDesc.dense(shape, dtype, map(letters.index, layout))


def _check_flag_is_ignorable(flag: str, absent_flags: list[str]) -> None:
    """MIOpen keeps adding flags, so reject an unknown one only if it may define the problem."""
    name = flag.lstrip("-").lower().replace("-", "_")
    similar = difflib.get_close_matches(name, absent_flags, n=1, cutoff=0.75)
    # "-K" is probably "-k", and "--n" is probably "-n".
    similar += [long for long in absent_flags if _FLAGS[long][0].lower() == name]
    if similar:
        raise InvalidValueError(
            f"{flag} is not a flag of MIOpenDriver; did you mean --{similar[0]}?"
        )
    if _PROBLEM_FLAG_PATTERN.search(name):
        raise InvalidValueError(f"{flag} is unknown, and its name suggests it changes the problem")
