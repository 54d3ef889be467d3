"""MIOpenDriver commands are parsed with MIOpenDriver's semantics."""

import pytest

from graphconv import InvalidValueError, PointwiseDesc
from graphconv.workloads import read

SMALL_LAYER = "-n 2 -c 4 -H 9 -W 8 -k 6"
LOG_PREFIX = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"


@pytest.fixture
def read_commands(tmp_path):
    def write_and_read(text, **keywords):
        path = tmp_path / "commands.txt"
        path.write_text(text)
        return read(path, **keywords)

    return write_and_read


@pytest.fixture
def read_problems(read_commands):
    return lambda flags, operation="conv": [
        w.problem for w in read_commands(f"MIOpenDriver {operation} {flags}")
    ]


def test_flags_describe_the_forward_problem(read_problems):
    (problem,) = read_problems(
        f"{SMALL_LAYER} -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 3 -g 2 -F 1", "convfp16"
    )
    shapes = [tensor.shape for tensor in problem.tensors]
    assert shapes == [(2, 4, 9, 8), (6, 2, 3, 2), (2, 6, 5, 5)]
    assert (problem.stride, problem.padding, problem.dilation) == ((2, 1), (1, 0), (1, 3))
    assert problem.dtype == "float16"


def test_defaults_match_miopen_and_repeated_flag_uses_last_value(read_problems):
    (problem,) = read_problems("-k 5 --out_channels 7 -F 1")
    assert (problem.x.shape, problem.w.shape) == ((100, 3, 32, 32), (7, 3, 3, 3))


@pytest.mark.parametrize(
    ("mask", "kinds"),
    [(0, "forward dgrad wgrad"), (2, "dgrad"), (5, "forward wgrad"), (6, "dgrad wgrad")],
)
def test_forw_bitmask_selects_passes(read_problems, mask, kinds):
    assert [problem.kind for problem in read_problems(f"{SMALL_LAYER} -F {mask}")] == kinds.split()


def test_each_tensor_keeps_its_own_layout_in_every_pass(read_problems):
    passes = read_problems(f"{SMALL_LAYER} -I CHWN --out_layout nhwc")
    orders = {(p.x.order, p.w.order, p.y.order) for p in passes}
    assert orders == {((1, 2, 3, 0), (0, 1, 2, 3), (0, 2, 3, 1))}


def test_depth_flags_apply_only_when_spatial_dim_is_3(read_problems):
    assert read_problems(f"{SMALL_LAYER} --conv_stride_d 0 --dilation_d 0 -! 5") == read_problems(
        SMALL_LAYER
    )
    (problem,) = read_problems(rf"{SMALL_LAYER} -_ 3 -! 5 -@ 2 -# 3 -\$ 1 -F 1")
    assert problem.output.shape == (2, 6, 2, 7, 6)


def test_gradients_of_a_transposed_layer_have_the_shapes_of_its_inputs(read_problems):
    passes = read_problems(f"{SMALL_LAYER} -m trans -g 2 -u 2 -v 2 -Y 1")
    assert [p.output.shape for p in passes] == [(2, 6, 20, 17), (2, 4, 9, 8), (4, 3, 3, 3)]


@pytest.mark.parametrize(
    ("flags", "size"),
    [("-z same -u 2", 111), ("-z same", 224), ("-z valid -p 1", 222), ("-z same -l 2", 220)],
)
def test_pad_mode_rounds_as_miopen_does(read_problems, flags, size):
    assert read_problems(f"-H 224 -F 1 {flags}")[0].output.shape[2] == size


def test_int8_command_has_int32_output_and_fused_bias(read_problems):
    (problem,) = read_problems(f"{SMALL_LAYER} -F 1 -b 1", "convint8")
    assert (problem.output.dtype, problem.inputs[2].shape) == ("int32", (1, 6, 1, 1))


def test_commands_are_found_in_logs_and_scripts_and_counted(read_commands, read_problems):
    logged = (
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {SMALL_LAYER} -F 1 -t 1"
    )
    lines = [
        "convolution started, epoch 1",
        logged,
        "MIOpenDriver bnorm -n 2",
        "# MIOpenDriver conv -n 9",
        logged,
        f"conv {SMALL_LAYER} \\",
        "  -F 1 > result.txt # again",
    ]
    workloads = read_commands("\n".join(lines))
    assert [(w.name, w.count) for w in workloads] == [("commands:2", 2), ("commands:6", 1)]
    assert {w.problem for w in workloads} == set(read_problems(f"{SMALL_LAYER} -F 1"))


@pytest.mark.parametrize("flags", ["--math_type 0", "-M 1 -N 1", "-& 3 -~ 1 -J 1", r"-\& 3"])
def test_run_flags_of_later_releases_are_accepted_without_warning(read_commands, flags):
    warnings = []
    command = f"MIOpenDriver convfp16 -n 2 -c 8 -H 9 -W 9 {flags} -k 4 -F 1"
    (workload,) = read_commands(command, note=warnings.append)
    assert (workload.problem.output.shape, warnings) == ((2, 4, 7, 7), [])


@pytest.mark.parametrize("flag", ["--power_limit", "-E", "-K"])
def test_unknown_flag_is_ignored_with_one_warning(read_commands, read_problems, flag):
    warnings = []
    workloads = read_commands(
        f"conv {flag} 1 {SMALL_LAYER}\nconv {SMALL_LAYER} {flag} -1", note=warnings.append
    )
    assert [workload.problem for workload in workloads] == read_problems(SMALL_LAYER) * 2
    assert [warning.split(", ")[-1] for warning in warnings] == [
        f"line 1: ignoring the unknown flag {flag}"
    ]


@pytest.mark.parametrize(
    "template",
    [
        '"./bin/MIOpenDriver {}"',
        "  './bin/MIOpenDriver {}',",
        "Run `MIOpenDriver {}` to reproduce.",
        '{{"log":"MIOpenDriver {}\\n","stream":"stderr"}}',
        "\x1b[36m(worker 3)\x1b[0m MIOpenDriver {}\x1b[0m",
        "[rank0]: 4711 MIOpen(OpenCL) 12.5: Command [LogCmdConvolution] MIOpenDriver.exe {} -S 85",
        r'"C:\Program Files\MIOpenDriver.exe" {} -d "my input.bin" -C C:\temp\new',
        "$DRIVER {} 2>&1 | tee log # MIOpenDriver conv -n 9",
        "MIOpenDriver \\\n  {}",
        "convert -resize 50% a.png\nconv1 - done\nMIOpenDriver convolution tests\n{}",
        "MIOpenDriver conv --help\nMIOpenDriver poolfp16 -M 0\nloading \\\n{}",
    ],
)
def test_command_is_extracted_from_surrounding_text(read_commands, read_problems, template):
    (workload,) = read_commands(template.format(f"conv -F 1 {SMALL_LAYER}"))
    assert [workload.problem] == read_problems(f"{SMALL_LAYER} -F 1")


def test_every_command_on_a_line_is_read(read_commands):
    workloads = read_commands("conv -F 1 -n 2; conv -F 1 -n 3 && ./MIOpenDriver conv -F 1 -n 4")
    assert [workload.problem.x.shape[0] for workload in workloads] == [2, 3, 4]


def test_algorithm_search_is_not_counted_as_a_call(read_commands):
    call = f"{LOG_PREFIX} conv {SMALL_LAYER} -F 1 -t 1\n"
    search = call.replace("LogCmd", "LogCmdFind")
    assert [workload.count for workload in read_commands(search * 3 + call * 2)] == [2]
    assert [workload.count for workload in read_commands(search * 3)] == [1]


def test_logged_three_dimensional_command_keeps_its_layouts(read_commands):
    flags = (
        f"{SMALL_LAYER} --in_d 5 --fil_d 2 --pad_d 1 --conv_stride_d 3 --dilation_d 1 "
        "--spatial_dim 3 "
        "--in_layout NDHWC --fil_layout NDHWC --out_layout NDHWC -m conv -g 1 -F 1 -t 1 -M 1"
    )
    (workload,) = read_commands(f"{LOG_PREFIX} convbfp16 {flags}")
    output = workload.problem.output
    assert (output.shape, output.order, output.dtype) == (
        (2, 6, 2, 7, 6),
        (0, 2, 3, 4, 1),
        "bfloat16",
    )


def test_logged_transposed_command_has_output_channels_per_group(read_commands, read_problems):
    warnings, flags = [], "-n 2 -c 4 -u 2 -m trans -g 2 -F 1 -t 1"
    (workload,) = read_commands(f"{LOG_PREFIX} conv -k 3 {flags}", note=warnings.append)
    assert [workload.problem] == read_problems(f"-k 6 {flags}")
    assert "does not log the output padding" in warnings[0]


@pytest.mark.parametrize(
    ("flags", "has_bias", "activations"),
    [
        ("-F 4", True, [PointwiseDesc("relu")]),
        ("-J 5 -m 8 -A 0.2", False, [PointwiseDesc("leaky_relu", slope=0.2)]),
        ("--fusion_mode 1 -m 7 -A 6", True, [PointwiseDesc("relu6")]),
        ("-F 5 -m 10 -A -1 -B 2", False, [PointwiseDesc("clamp", low=-1, high=2)]),
        ("-F 6", True, []),
    ],
)
def test_fused_command_is_parsed_with_its_epilogue(read_commands, flags, has_bias, activations):
    without_convolution = f"{LOG_PREFIX} CBAInfer -F 2 -n 2 -c 4 -H 9 -W 8 -m 1 -I 0"
    (workload,) = read_commands(
        f"{without_convolution}\n{LOG_PREFIX} CBAInferfp16 {flags} {SMALL_LAYER} -g 1"
    )
    problem = workload.problem
    assert (problem.output.shape, problem.dtype) == ((2, 6, 7, 6), "float16")
    assert len(problem.inputs) == 2 + has_bias
    assert [step.function for step in problem.steps if step.function] == activations


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("conv -n8", "'-n8' is not a flag"),
        ("conv --batchsize=8", "'--batchsize=8' is not a flag"),
        (
            "conv --batch_size 8",
            "--batch_size is not a flag of MIOpenDriver; did you mean --batchsize",
        ),
        ("conv -K 8", "-K is not a flag of MIOpenDriver; did you mean --out_channels"),
        ("conv --stride 2", "--stride is unknown, and its name suggests it changes the problem"),
        ("conv --new_flag -n 2", "--new_flag has no value"),
        (f"{LOG_PREFIX} conv -n 32 -c 6", "the logged command is truncated"),
        ("CBAInfer -F 4 -m 6", "--activMode 6 .* is not supported"),
        ("conv -n -c 3", "-n has no value"),
        ("conv -n eight", "--batchsize is 'eight'"),
        ("conv -u 0", "--conv_stride_h is 0"),
        ("conv -F 8", "--forw is '8'"),
        ("conv -m fft", "--mode is 'fft'"),
        ("conv -g 2", "groups is 2"),
        ("conv -I NGC01", "--in_layout is 'NGC01'"),
        ("conv -Z 1 -L 4", "--tensor_vect 1 is not supported"),
        ("convfp8 -n 1", "'convfp8' is not supported"),
    ],
)
def test_invalid_command_reports_file_line_and_cause(read_commands, command, message):
    with pytest.raises(InvalidValueError, match=rf"commands\.txt, line 2: {message}"):
        read_commands(f"conv -n 1\n{command}")
