"""A candidate is used only after it has passed the filter and validation."""

import numpy as np
import pytest

import graphconv
from graphconv import ConvDesc, GraphBuilder, NoPlanError, Options, TensorDesc
from graphconv.arrays import get_default_backend
from graphconv.cache.keys import PlanKey
from graphconv.devices import CPU, get_gpu
from graphconv.engines.host_epilogue import round_to_dtype, run_epilogue
from graphconv.errors import UnsupportedError, ValidationError
from graphconv.validation import Validator
from graphconv.validation.probes import build_problem_suite
from tests.support import backends
from tests.support.cases import Case, Example
from tests.support.described import DescribedGpu
from tests.support.engines import MockCandidate, MockProgram, write_past_output
from tests.support.layers import FUSED, PLAIN
from tests.support.layouts import CHANNELS_LAST, Layout


def with_output_transform(transform):
    return lambda launch: (launch.run(), launch.transform_output(transform))


def increment_last_element(output):
    output[-1, -1, -1, -1] += 1
    return output


def propagate_nan_to_neighbors(output):
    is_nan = np.isnan(output)
    return np.where(is_nan | np.roll(is_nan, 1, -1) | np.roll(is_nan, -1, -1), np.nan, output)


def write_before_output(launch):
    launch.run()
    launch.zero_range(launch.output_start - 4, launch.output_start)


def write_past_workspace(launch):
    launch.run()
    launch.zero_range(launch.workspace_end, launch.workspace_end + 4)


def clear_output_before_run(launch):
    launch.zero_range(launch.output_start, launch.output_end)
    launch.run()


def round_before_epilogue(launch):
    """Round the convolution to the output's dtype first, as unfused frameworks do."""
    *inputs, _ = map(launch.read_tensor, range(len(launch.problem.tensors)))
    rounded = graphconv.conv2d(*inputs[:2], padding=1)
    operands = [operand.astype(np.float64) for operand in inputs[2:]]
    values = run_epilogue(launch.problem, rounded.astype(np.float64), operands, launch.scales)
    launch.transform_output(lambda output: round_to_dtype(values, launch.output.dtype))


def with_operand_transform(transform):
    def run_launch(launch):
        x, w = (transform(launch.read_tensor(index)) for index in (0, 1))
        launch.transform_output(lambda output: graphconv.conv2d(x, w, padding=1))

    return run_launch


def flush_subnormals(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, 0, values)


def replace_max_with_infinity(values):
    is_largest = np.abs(values) == np.finfo(values.dtype).max
    return np.where(is_largest, np.copysign(np.inf, values), values)


INT8 = FUSED.with_changes(
    dtype="int8", out_dtype="int32", bias=False, residual=False, activation=None
)
FAULTS = {
    "wrong last element": (PLAIN, with_output_transform(increment_last_element), "relative error"),
    "integer off by one": (INT8, with_output_transform(increment_last_element), "off by up to 1"),
    "low precision": (PLAIN, with_output_transform(np.float16), "relative error"),
    "no output": (PLAIN, lambda launch: None, "the reference is finite"),
    "lost NaN": (FUSED, with_output_transform(lambda y: np.fmax(y, 0)), "does not propagate"),
    "lost infinity": (
        FUSED,
        with_output_transform(lambda y: np.minimum(y, 65504)),
        "does not propagate",
    ),
    "spread NaN": (
        PLAIN,
        with_output_transform(propagate_nan_to_neighbors),
        "the reference is finite",
    ),
    "write past output": (PLAIN, write_past_output, "outside its output"),
    "write before output": (PLAIN, write_before_output, "outside its output"),
    "write past workspace": (PLAIN, write_past_workspace, "outside its workspace"),
    "write into stride gaps": (
        PLAIN.with_changes(out=Layout(sliced=1)),
        clear_output_before_run,
        "outside its output",
    ),
    "unsafe in place": (
        FUSED.with_changes(out="residual"),
        clear_output_before_run,
        "failed validation",
    ),
}


def get_rejection_reasons(plan):
    return {result.name: result.dropped for result in plan.selection.record.outcomes}


@backends.on_each_device
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_candidate_is_rejected_with_reason_and_next_one_runs(
    backend, install_candidates, fault
):
    case, on_launch, reason = FAULTS[fault]
    install_candidates(
        MockCandidate("wrong", on_launch, workspace_size=1024), MockCandidate("right")
    )
    example = Example(case, backend)

    example.run_and_verify()

    assert example.make_plan().name == "planted:right"
    assert reason in get_rejection_reasons(example.make_plan())["planted:wrong"]
    assert reason in example.make_plan().explain()


def validate_on_host(case, on_launch, is_gpu=False):
    """Return the validation error of a mock program. `is_gpu` selects a GPU's probes."""
    graph = Example(case, backends.load_backend("numpy")).graph
    problem = graph.problem
    key = PlanKey.from_options(problem, DescribedGpu() if is_gpu else CPU, Options())
    real_program = graphconv.plan(graph, device="cpu").selection.program
    program = MockProgram(MockCandidate("wrong", on_launch), real_program, problem, CPU)
    with Validator(build_problem_suite(key), get_default_backend(CPU), CPU, 0) as validator:
        try:
            return validator.validate_program(program)
        except ValidationError as error:
            return str(error)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu", "tanh"])
@pytest.mark.parametrize("residual", [False, True])
def test_rounding_before_the_epilogue_fails_validation(dtype, activation, residual):
    case = FUSED.with_changes(dtype=dtype, activation=activation, residual=residual)
    assert "given large accumulators" in validate_on_host(case, round_before_epilogue)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "saturate",
    [lambda builder: builder.clamp(-100, 100), lambda builder: builder.cast("int8")],
    ids=["clamp", "cast"],
)
def test_correct_program_passes_validation_if_a_saturated_value_is_cancelled(dtype, saturate):
    x, w = TensorDesc((2, 16, 6, 6), dtype), TensorDesc((16, 16, 3, 3), dtype)
    builder = saturate(GraphBuilder().conv(x, w, ConvDesc(padding=1)))
    builder = builder.divide(TensorDesc((1, 16, 1, 1), "float32"), "divisor")
    graph = builder.add(TensorDesc(x.shape, "float32"), "addend").cast(dtype).build()

    plan = graphconv.plan(graph, device="cpu")

    assert not any(get_rejection_reasons(plan).values())


def test_rounding_before_relu_alone_passes_validation():
    case = FUSED.with_changes(bias=False, residual=False)
    assert validate_on_host(case, round_before_epilogue) is None


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("transform", [flush_subnormals, replace_max_with_infinity])
def test_narrower_operand_range_fails_validation(dtype, transform):
    case = PLAIN.with_changes(dtype=dtype)
    assert validate_on_host(case, with_operand_transform(np.copy), is_gpu=True) is None
    assert "subnormal and maximal" in validate_on_host(
        case, with_operand_transform(transform), is_gpu=True
    )


@backends.on_each_device
def test_tuning_rejects_out_of_bounds_write_and_preserves_user_arrays(backend, install_candidates):
    install_candidates(MockCandidate("wrong", write_past_output))
    case = Case((155 if backend.is_gpu else 3, 2, 64, 64), (64, 2, 5, 5), "wgrad", out=Layout())
    example = Example(case, backend)
    operands = example.make_operands()
    dw_with_guard = backend.from_numpy(np.full((65, 2, 5, 5), 7, np.float32))

    example.verify_result(
        example.call_function(operands, out=dw_with_guard[:64], options=Options(tune="quick"))
    )

    assert "outside its output" in get_rejection_reasons(example.make_plan())["planted:wrong"]
    assert (backend.to_numpy(dw_with_guard)[64] == 7).all()
    assert all(backend.to_bytes(operands[n]) == example.values[n].tobytes() for n in ("x", "dy"))


def test_validation_runs_once_and_never_on_user_arrays(host_backend, install_candidates):
    outputs = []
    install_candidates(
        MockCandidate(
            "recorded", lambda launch: (outputs.append(launch.output_start), launch.run())
        )
    )
    example = Example(PLAIN.with_changes(out=Layout()), host_backend)
    operands = example.make_operands()

    for _ in range(3):
        example.call_function(operands)

    is_user_output = [output == host_backend.get_address(operands["out"]) for output in outputs]
    assert len(outputs) > 3
    assert is_user_output == [False] * (len(outputs) - 3) + [True] * 3


def test_failed_candidate_excludes_other_configs_of_its_family(host_backend, install_candidates):
    sibling = MockCandidate("gemm_m64")
    install_candidates(
        MockCandidate("gemm_m32", write_past_output), sibling, MockCandidate("direct")
    )

    assert Example(PLAIN, host_backend).make_plan().name == "planted:direct"
    assert sibling.build_count == 0


def test_faulty_pinned_candidate_raises_no_plan_error(host_backend, install_candidates):
    install_candidates(MockCandidate("wrong", write_past_output))
    with pytest.raises(NoPlanError, match="failed validation: writes outside"):
        Example(PLAIN, host_backend).make_plan(candidate="planted:wrong")


@backends.run_on("cupy")
def test_incorrect_cudnn_int8_engines_are_rejected(backend):
    from graphconv.engines.cudnn import get_cudnn_version

    example = Example(INT8.with_changes(x=(4, 64, 28, 28), w=(64, 64, 3, 3)), backend)
    options = Options(exclude_engines=["triton"])

    example.run_and_verify(options)

    plan = example.make_plan(options)
    assert "cudnn:" in plan.name
    if get_cudnn_version().startswith("9.19.") and get_gpu(0).capability == 90:
        eng28_reasons = [
            reason
            for name, reason in get_rejection_reasons(plan).items()
            if name.startswith("cudnn:eng28")
        ]
        assert eng28_reasons and all(eng28_reasons), plan.explain()


@pytest.mark.parametrize("name", ["planted", "planted:gemm", "planted:gemm_m32", "PLANTED"])
def test_exclude_engines_matches_engine_family_or_candidate_name(
    host_backend, install_candidates, name
):
    excluded = MockCandidate("gemm_m32")
    install_candidates(excluded)
    example, options = Example(PLAIN, host_backend), Options(exclude_engines=[name])

    assert f"exclude_engines contains {name.lower()!r}" in example.make_plan(options).explain()
    assert "planted:gemm_m32" not in example.list_candidate_names(options)
    assert excluded.build_count == 0


def test_exclude_engines_does_not_match_prefix_of_family_name(host_backend, install_candidates):
    install_candidates(MockCandidate("eng28"))
    assert (
        Example(PLAIN, host_backend)
        .make_plan(Options(exclude_engines="planted:eng2"))
        .name.endswith("28")
    )


@backends.run_on("cupy")
@pytest.mark.parametrize("name", ["cudnn", "triton"])
def test_layer_runs_with_cudnn_or_triton_excluded(backend, name):
    example, options = Example(FUSED, backend), Options(exclude_engines=[name])
    example.run_and_verify(options)
    assert f"{name}:" not in example.make_plan(options).name


def test_nondeterministic_candidate_requires_deterministic_false(host_backend, install_candidates):
    install_candidates(MockCandidate("atomics", traits={"deterministic": False}))
    example = Example(PLAIN, host_backend)

    assert "nondeterministic" in get_rejection_reasons(example.make_plan())["planted:atomics"]
    assert example.make_plan(Options(deterministic=False)).name == "planted:atomics"


def test_candidate_above_workspace_limit_is_rejected(host_backend, install_candidates):
    install_candidates(
        MockCandidate("large", workspace_size=4097), MockCandidate("small", workspace_size=4096)
    )
    plan = Example(PLAIN, host_backend).make_plan(Options(workspace_limit=4096))

    assert (plan.name, plan.workspace_size) == ("planted:small", 4096)
    assert "needs 4097 bytes" in get_rejection_reasons(plan)["planted:large"]


@backends.run_on("cupy")
def test_kernel_above_shared_memory_limit_is_not_selected(backend, monkeypatch):
    case = FUSED.with_changes(x=(32, 128, 28, 28), w=(128, 128, 3, 3), layout=CHANNELS_LAST)
    example, options = Example(case, backend), Options(exclude_engines=["cudnn"])
    default_plan = example.make_plan(options)
    graphconv.clear_cache(disk=True)
    monkeypatch.setattr(get_gpu(0), "max_shared_bytes", 64 << 10)

    example.run_and_verify(options)

    assert example.make_plan(options).name != default_plan.name


def test_no_plan_error_lists_problem_versions_reasons_and_remedies(
    host_backend, install_candidates
):
    install_candidates(
        MockCandidate("wrong", write_past_output),
        MockCandidate("atomics", traits={"deterministic": False}),
        MockCandidate("large", workspace_size=2 << 30),
        MockCandidate(
            "unsupported", build_error=UnsupportedError("the kernel supports 3-D problems only")
        ),
        exclusive=True,
    )
    with pytest.raises(NoPlanError) as error:
        Example(PLAIN, host_backend).call_function()

    problem, versions = ["float32 (2, 8, 10, 10)"], [f"numpy: {np.__version__}"]
    causes = ["outside its output", "nondeterministic", "bytes of workspace", "3-D problems only"]
    remedies = ["a higher workspace_limit or deterministic=False"]
    for part in problem + versions + causes + remedies:
        assert part in str(error.value)
