"""The four tuning modes, the tuning levels of their records, and the autotuner's budget."""

import pytest

import graphconv
from graphconv import NoPlanError, Options, TensorDesc
from graphconv.engines.candidate_id import CandidateId
from graphconv.errors import UnsupportedError
from graphconv.planning.autotuner import TUNING_BUDGETS
from graphconv.planning.planner import PLANNER
from tests.support import backends
from tests.support.candidates import group_by_engine_path
from tests.support.cases import Example
from tests.support.engines import MockCandidate, MockEngine, with_delay, write_past_output
from tests.support.layers import FUSED, PLAIN

QUICK, FULL, CACHED = (Options(tune=mode) for mode in ("quick", "full", "cached"))
# Far more than a small layer takes, even on a busy machine.
SLOW = with_delay(0.02)


@pytest.fixture
def example(host_backend):
    return Example(PLAIN, host_backend)


def get_times(plan):
    return {name: seconds for name, seconds, _ in plan.selection.record.outcomes if seconds}


def test_heuristic_selects_first_candidate_without_timing(example, install_candidates):
    install_candidates(MockCandidate("first", SLOW), fast := MockCandidate("fast"), exclusive=True)
    plan = example.make_plan()

    assert (plan.name, get_times(plan), fast.build_count) == ("planted:first", {}, 0)
    assert graphconv.cache_info().tunings == 0


@pytest.mark.parametrize("options", [QUICK, FULL], ids=["quick", "full"])
def test_tuning_selects_fastest_candidate(example, install_candidates, options):
    install_candidates(MockCandidate("first", SLOW), MockCandidate("fast"), exclusive=True)
    plan = example.make_plan(options)

    assert plan.name == "planted:fast"
    assert get_times(plan).keys() == {"planted:first", "planted:fast"}
    assert graphconv.cache_info().tunings == 1


def test_full_times_candidates_beyond_the_quick_shortlist(example, install_candidates):
    leading = [
        MockCandidate(f"first{n}", with_delay(0.01))
        for n in range(TUNING_BUDGETS[1].candidates_per_engine)
    ]
    install_candidates(*leading, MockCandidate("last"), exclusive=True)

    assert example.make_plan(QUICK).name.startswith("planted:first")
    assert example.make_plan(FULL).name == "planted:last"


def test_quick_times_candidates_of_every_engine(example, install_candidates):
    install_candidates(*(MockCandidate(f"first{n}", SLOW) for n in range(8)))
    assert example.make_plan(QUICK).name.startswith("cpu:")


def test_cached_mode_raises_until_record_exists(example):
    with pytest.raises(NoPlanError, match="warm it first"):
        example.call_function(options=CACHED)

    example.call_function()
    graphconv.clear_cache()

    example.run_and_verify(CACHED)


@pytest.mark.parametrize("clears_memory", [False, True], ids=["memory", "disk"])
def test_record_matches_its_level_and_lower_and_higher_level_retunes(example, clears_memory):
    modes = ["heuristic", "quick", "heuristic", "quick", "full", "quick", "cached", "full"]
    levels, tuning_counts = [], []
    for mode in modes:
        if clears_memory:
            graphconv.clear_cache()
        before = graphconv.cache_info().tunings
        levels.append(example.make_plan(Options(tune=mode)).selection.record.rank)
        tuning_counts.append(graphconv.cache_info().tunings - before)

    assert levels == [0, 1, 1, 1, 2, 2, 2, 2]
    assert tuning_counts == [0, 1, 0, 0, 1, 0, 0, 0]


def test_warm_function_uses_tuned_plan_after_tuning(example, install_candidates):
    install_candidates(first := MockCandidate("first", SLOW), MockCandidate("fast"), exclusive=True)
    example.call_function()
    example.make_plan(QUICK)
    first.launch_count = 0

    example.run_and_verify()

    assert first.launch_count == 0


def test_environment_variable_sets_default_mode(example, monkeypatch):
    monkeypatch.setenv("GRAPHCONV_TUNE", "quick")
    example.run_and_verify()
    assert graphconv.cache_info().tunings == 1


def test_failing_candidates_do_not_end_the_search(example, install_candidates):
    def fail_during_timing(launch):
        if flaky.launch_count > 3:
            raise UnsupportedError("launch failed")
        launch.run()

    unsupported = MockCandidate("unsupported", build_error=UnsupportedError("build failed"))
    flaky = MockCandidate("flaky", fail_during_timing)
    install_candidates(
        unsupported,
        MockCandidate("wrong", write_past_output),
        flaky,
        MockCandidate("valid"),
        exclusive=True,
    )

    plan = example.make_plan(FULL)

    assert plan.name == "planted:valid"
    assert all(reason in plan.explain() for reason in ("build failed", "outside", "launch failed"))


def test_failing_finalist_does_not_end_the_search(example, install_candidates):
    def fail_in_final_round(launch):
        if flaky.launch_count > 8:
            raise UnsupportedError("launch failed")
        SLOW(launch)

    flaky = MockCandidate("flaky", fail_in_final_round)
    install_candidates(MockCandidate("valid", SLOW), flaky, exclusive=True)

    example.run_and_verify(plan=example.make_plan(FULL))


def test_tuning_stops_when_its_budget_is_spent(example, install_candidates, monkeypatch):
    monkeypatch.setitem(TUNING_BUDGETS, 2, TUNING_BUDGETS[2]._replace(seconds=0.1))
    candidates = [MockCandidate(f"slow{n}", SLOW) for n in range(20)]
    install_candidates(*candidates, exclusive=True)

    plan = example.make_plan(FULL)

    # Validation and one timing take over two launches, so a fourth candidate exceeds the budget.
    assert 1 <= len(get_times(plan)) <= 3
    assert candidates[-1].build_count == 0


def test_fallback_is_not_run_if_another_candidate_is_valid(example, install_candidates):
    install_candidates(
        fallback := MockCandidate("fallback", traits={"is_fallback": True}),
        MockCandidate("valid"),
        exclusive=True,
    )
    assert example.make_plan(FULL).name == "planted:valid"
    assert fallback.launch_count == 0


@pytest.mark.gpu
@pytest.mark.large
def test_tuning_meets_budget_despite_slow_fallback_engines():
    x, w = TensorDesc((100, 1, 530, 1430), "float32"), TensorDesc((1, 1, 30, 30), "float32")

    plan = graphconv.plan(graphconv.conv_graph(x, w), QUICK, "cuda")

    # A running kernel cannot be interrupted, so one candidate may exceed the budget.
    *others, _ = sorted(get_times(plan).values())
    assert sum(others) <= TUNING_BUDGETS[1].seconds, plan.explain()


@backends.on_each_device
@pytest.mark.parametrize("options", [QUICK, FULL], ids=["quick", "full"])
def test_real_engines_are_tuned_from_tensor_descriptors(backend, options, monkeypatch):
    # On a GPU that other tests share, 0.5 s may expire before every engine is timed.
    monkeypatch.setitem(TUNING_BUDGETS, 1, TUNING_BUDGETS[1]._replace(seconds=5.0))
    example = Example(FUSED, backend)

    plan = example.make_plan(options)

    example.verify_result(
        example.run_plan(plan, workspace=backend.allocate_bytes(plan.workspace_size))
    )
    assert plan.name in get_times(plan)
    expected = {"cudnn", "triton:gemm"} if backend.is_gpu else {"cpu:matmul"}
    assert expected <= group_by_engine_path(get_times(plan)).keys(), plan.explain()


@pytest.mark.parametrize(("channels", "expects_fusion"), [(8, False), (64, True)])
def test_full_tries_all_runtime_compiled_fusions_only_for_large_k(
    host_backend, monkeypatch, tmp_path, channels, expects_fusion
):
    def make_engine(name, *candidates):
        engine = MockEngine(candidates, tmp_path)
        engine.id = CandidateId(name)
        return engine

    per_shape_traits = {"compiles_per_shape": True}
    fusions = [MockCandidate(f"slow{n}", with_delay(0.03), per_shape_traits) for n in range(3)]
    engines = [
        make_engine("own", MockCandidate("fused", with_delay(0.06))),
        make_engine("vendor", *fusions, MockCandidate("best", traits=per_shape_traits)),
    ]
    monkeypatch.setattr(PLANNER, "_list_engines", lambda problem, target: engines)
    example = Example(
        PLAIN.with_changes(x=(1, channels, 4, 4), w=(4, channels, 3, 3)), host_backend
    )

    assert example.make_plan(QUICK).name == "own:fused"
    assert example.make_plan(FULL).name == ("vendor:best" if expects_fusion else "own:fused")
