"""torch.compile(backend="graphconv")."""

import copy
import os
import tomllib
from pathlib import Path

import pytest

import graphconv
from tests.support import backends, processes

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch._inductor.utils import run_and_get_code  # noqa: E402

from graphconv.torch import fusions  # noqa: E402


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    # Starting the compile pool and probing for vector instructions take longer than the tests.
    fast_compile_config = torch._inductor.config.patch(
        {"compile_threads": 1, "cpp.vec_isa_ok": False}
    )
    with fast_compile_config, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def make_batch_norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


class ResidualBlock(nn.Module):
    """A residual block with a depthwise layer and a projected shortcut."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Sequential(
            nn.Conv2d(8, 16, 3, 1, 1), make_batch_norm(16), nn.ReLU(inplace=True)
        )
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, groups=16), make_batch_norm(16))
        self.shortcut = nn.Conv2d(8, 16, 1, bias=False)

    def forward(self, x):
        y = self.depthwise(self.dense(x))
        y += self.shortcut(x)
        return F.silu(y)


def make_images(device="cpu", batch=2, size=6):
    return torch.randn(batch, 8, size, size, device=device)


def compile_and_compare(function, *inputs, tolerance=1e-4):
    """Compile `function`, compare values and strides with eager mode, and return the fusions."""
    with fusions() as reported, torch.no_grad():
        actual = torch.compile(function, backend="graphconv", fullgraph=True)(*inputs)
        expected = function(*inputs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)
    return [" + ".join(fusion.operations) for fusion in reported]


@pytest.fixture
def plan_keys(monkeypatch):
    """A list that receives the PlanKey of each later request to the planner."""
    keys = []
    monkeypatch.setattr(graphconv.functional.plans.PLANNER, "observers", [keys.append])
    return keys


@backends.on_torch
@pytest.mark.parametrize("freezing", [False, True])
def test_residual_block_compiles_to_one_channels_last_call_per_layer(backend, freezing, plan_keys):
    with torch._inductor.config.patch(freezing=freezing), fusions() as reported:
        fused = compile_and_compare(
            ResidualBlock().to(backend.device).eval(), make_images(backend.device)
        )

    assert fused == [
        "conv + bias + scale + shift + relu",
        "conv + bias + scale + shift + residual + silu",
        "conv",
    ]
    assert str(reported[2]) == "shortcut: conv, (2, 8, 6, 6) -> (2, 16, 6, 6)"
    assert {key.problem for key in plan_keys} == {fusion.graph.problem for fusion in reported}
    assert all(key.problem.x.strides[1] == key.problem.y.strides[1] == 1 for key in plan_keys)
    assert any(step.op == "mul" for key in plan_keys for step in key.problem.steps) != freezing


def test_every_activation_is_fused():
    activations = {
        "relu6": nn.ReLU6(inplace=True),
        "clamp(low=-1, high=1)": nn.Hardtanh(),
        "leaky_relu(slope=0.2)": nn.LeakyReLU(0.2),
        "elu(alpha=0.5)": nn.ELU(0.5),
        "softplus(beta=2)": nn.Softplus(2),
        "gelu": nn.GELU(),
        "gelu_tanh": nn.GELU("tanh"),
        "hardswish": nn.Hardswish(),
        "hardsigmoid": nn.Hardsigmoid(),
        "sigmoid": nn.Sigmoid(),
        "tanh": nn.Tanh(),
    }
    layers = [nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), a) for a in activations.values()]
    x = (4 * make_images()).contiguous(memory_format=torch.channels_last)

    fused = compile_and_compare(lambda x: [layer(x) for layer in layers], x)

    assert fused == [f"conv + {name}" for name in activations]


def test_fusion_stops_where_it_would_change_the_result():
    w, gain = torch.randn(7, 8, 8, 1, 1).unbind(), torch.randn(8, 1, 1)

    def run_model(x):
        shared = F.conv2d(x, w[0])
        mutated = F.conv2d(x, w[1])
        mutated[:, :2].zero_()
        return (
            F.gelu(shared) + shared,
            mutated.relu(),
            (F.conv2d(x, w[2]) + x) * gain,
            (F.conv2d(x, w[3]).relu() + x).tanh(),
            1 - F.selu(F.conv2d(x, w[4]) * 2 - gain),
            torch.add(F.conv2d(x, w[5]), x, alpha=2).view(2, -1),
            F.conv2d(x, w[6]).as_strided((4, 4), (7, 1)) + 1,
        )

    assert compile_and_compare(run_model, make_images()) == [
        "conv",
        "conv",
        "conv + residual",
        "conv + relu + residual",
        "conv + scale + shift",
        "conv",
        "conv",
    ]


def test_1d_3d_and_transposed_convolutions_are_fused():
    layers = nn.Conv1d(1, 4, 3, 2), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), nn.Conv3d(2, 2, 2)
    inputs = torch.randn(2, 1, 9), torch.randn(1, 4, 1, 1), torch.randn(1, 2, 3, 3, 3)

    fused = compile_and_compare(
        lambda *xs: [f(x).relu() for f, x in zip(layers, xs, strict=True)], *inputs
    )

    assert fused == ["conv + bias + relu", "conv_transpose + bias + relu", "conv + bias + relu"]


@backends.on_torch
def test_linear_layers_over_channels_are_fused_as_convolutions(backend):
    tensor_options = {"device": backend.device, "dtype": torch.float16}
    up, down, gain = (
        nn.Linear(8, 32, **tensor_options),
        nn.Linear(32, 8, **tensor_options),
        torch.rand(8, 1, 1, **tensor_options),
    )
    x = make_images().to(**tensor_options, memory_format=torch.channels_last)

    def run_model(x):
        return gain * down(F.gelu(up(x.permute(0, 2, 3, 1)))).permute(0, 3, 1, 2) + x

    fused = compile_and_compare(run_model, x, tolerance=4e-3)

    assert fused == ["linear + bias + gelu", "linear + bias + scale + residual"]


def test_updated_weights_and_statistics_take_effect_without_recompilation():
    model, other, x = ResidualBlock().eval(), ResidualBlock().eval(), make_images()
    compiled = torch.compile(model, backend="graphconv")
    with torch.no_grad():
        compiled(x)
        model.load_state_dict(other.state_dict())
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(compiled(x), other(x))


def test_dynamic_shapes_compile_once_for_all_batch_and_image_sizes():
    model = ResidualBlock().eval()
    compiled = torch.compile(model, backend="graphconv", dynamic=True)
    with fusions() as reported, torch.no_grad():
        for x in (
            make_images(batch=3, size=5),
            make_images(batch=4, size=7),
            make_images(batch=9, size=2),
        ):
            torch.testing.assert_close(compiled(x), model(x))
    assert [len(fusion.operations) for fusion in reported] == [5, 6, 1]


def run_training_step(model, x, autocast=False):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        loss = model(x).float().square().mean()
    loss.backward()
    return torch.cat([loss[None], *(p.grad.flatten() for p in model.parameters())])


@backends.on_torch
@pytest.mark.parametrize(("autocast", "bound"), [(False, 1e-4), (True, 3e-2)])
def test_training_gradients_and_statistics_match_eager(backend, autocast, bound, plan_keys):
    model = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.ReLU(), ResidualBlock()).to(
        backend.device
    )
    eager_model, x = copy.deepcopy(model), make_images(backend.device)

    with fusions() as reported:
        actual = run_training_step(torch.compile(model, backend="graphconv"), x, autocast)
    expected = run_training_step(eager_model, x, autocast)

    assert (actual - expected).norm() <= bound * expected.norm()
    torch.testing.assert_close(model.state_dict(), eager_model.state_dict(), rtol=bound, atol=bound)
    assert reported[0].operations == ("conv_transpose", "bias", "relu")
    assert (
        len(plan_keys) == len(reported) == 4 + 3 + 4
    )  # The first layer's input needs no gradient.
    assert {key.problem for key in plan_keys} == {fusion.graph.problem for fusion in reported}
    assert {key.problem.dtype for key in plan_keys} == {"bfloat16" if autocast else "float32"}


def test_training_saves_its_activations_channels_last():
    layers = nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1)
    compiled = torch.compile(nn.Sequential(*layers), backend="graphconv")

    result = compiled(x := make_images())

    saved = [t for t in result.grad_fn.saved_tensors if t.shape == x.shape and not t.is_set_to(x)]
    assert [tensor.stride(1) for tensor in saved] == [1, 1]
    assert result.is_contiguous()


def test_warming_from_recording_of_compiled_model_gives_disk_hit(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHCONV_TUNE", "quick")
    layer, x, recording = nn.Conv2d(8, 8, 1), make_images(), tmp_path / "model.jsonl"
    with graphconv.record(recording):
        compile_and_compare(layer, x)
    assert graphconv.cache_info().tunings == 1

    graphconv.clear_cache(disk=True)
    graphconv.warm(recording, device="cpu")
    graphconv.clear_cache()
    monkeypatch.setenv("GRAPHCONV_TUNE", "cached")
    compile_and_compare(layer, x)

    assert graphconv.cache_info().disk_hits == 1


@pytest.fixture
def tune_modes(monkeypatch):
    """A list that receives the tune mode of each convolution that is bound to a program."""
    planner, modes = graphconv.functional.plans.PLANNER, []
    make_program_getter = planner.make_program_getter

    def record_mode(key, options, backend):
        modes.append(options.tune)
        return make_program_getter(key, options, backend)

    monkeypatch.setattr(planner, "make_program_getter", record_mode)
    return modes


@pytest.mark.parametrize(
    ("benchmark_flag", "mode", "expected"),
    [(False, None, "heuristic"), (True, None, "quick"), (False, "max-autotune", "full")],
)
def test_torch_settings_select_tune_mode_of_layers_gradients_and_functions(
    benchmark_flag, mode, expected, tune_modes
):
    layer, x = nn.Conv2d(8, 8, 1, bias=False), make_images().requires_grad_()

    def run_layers(x):
        return graphconv.conv2d(layer(x), layer.weight, stride=2)

    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark_flag, allow_tf32=False):
        actual = torch.compile(run_layers, backend="graphconv", mode=mode)(x)
        actual.backward(torch.ones_like(actual))

    torch.testing.assert_close(actual, F.conv2d(layer(x), layer.weight, stride=2))
    assert tune_modes == [expected] * 6
    assert graphconv.cache_info().tunings == (0 if expected == "heuristic" else 6)


def test_inductor_cache_distinguishes_cudnn_benchmark_and_environment_overrides_it(
    tune_modes, monkeypatch, tmp_path
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, x, counters = nn.Conv2d(8, 8, 1), make_images(), torch._dynamo.utils.counters

    def is_cache_hit(benchmark):
        torch.compiler.reset()
        graphconv.clear_cache(disk=True)
        counters.clear()
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark), torch.no_grad():
            torch.testing.assert_close(torch.compile(layer, backend="graphconv")(x), layer(x))
        return bool(counters["inductor"]["fxgraph_cache_hit"])

    assert [is_cache_hit(flag) for flag in (False, True, False, True)] == [False, False, True, True]
    monkeypatch.setenv("GRAPHCONV_TUNE", "heuristic")
    assert is_cache_hit(True)
    assert tune_modes == ["heuristic", "quick", "heuristic", "quick", "heuristic"]
    monkeypatch.setenv("GRAPHCONV_TUNE", "cached")
    with pytest.raises(graphconv.NoPlanError):
        is_cache_hit(True)


def test_user_pass_runs_after_the_fusion_pass():
    targets = []
    options = {"joint_custom_pre_pass": lambda graph: targets.extend(n.target for n in graph.nodes)}
    with torch.no_grad():
        torch.compile(nn.Conv2d(8, 8, 1), backend="graphconv", options=options)(make_images())
    assert torch.ops.graphconv.conv.default in targets


@backends.on_torch
def test_generated_code_bypasses_dispatcher_and_keeps_all_settings(backend):
    x, w = make_images(backend.device), torch.randn(4, 4, 3, 2, device=backend.device)
    clamp = graphconv.PointwiseDesc("clamp", low=-0.3)
    settings = {"padding": "same", "groups": 2, "flip": True, "activation": clamp, "alpha": 0.1}

    def run_layer(x, w):
        return graphconv.conv2d(x, w, out_dtype="float64", out_scale=3.0, **settings)

    compiled = torch.compile(run_layer, backend="graphconv", fullgraph=True)
    actual, (code,) = run_and_get_code(compiled, x, w)

    assert torch.equal(actual, run_layer(x, w)) and actual.dtype is torch.float64
    assert "= extern_kernels.graphconv(" in code and "= torch.ops.graphconv" not in code


def test_negated_view_runs_uncompiled_and_keeps_its_sign():
    z, layer = torch.complex(make_images(), make_images()), nn.Conv2d(8, 4, 3)
    assert compile_and_compare(layer, z.imag) and not compile_and_compare(layer, z.conj().imag)


def test_detached_output_compiles_with_weights_that_require_grad():
    layer, x = nn.Conv2d(8, 4, 3), make_images()
    compiled = torch.compile(lambda x: layer(x).detach(), backend="graphconv", fullgraph=True)
    torch.testing.assert_close(compiled(x), layer(x).detach())


def test_compiled_training_step_matches_eager():
    layer, x = nn.Conv2d(8, 4, 3), make_images().requires_grad_()

    def run_step():
        layer.zero_grad()
        layer(x).square().sum().backward()
        return layer.weight.grad

    torch.testing.assert_close(torch.compile(run_step, backend="graphconv")(), run_step())


def test_entry_point_registers_backend_without_import(tmp_path):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["graphconv"]
    (dist_info := tmp_path / "graphconv-0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: graphconv\nVersion: 0\n")
    (dist_info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ngraphconv = {target}\n")

    def get_backend_module():
        import torch._dynamo

        return torch._dynamo.lookup_backend("graphconv").__module__

    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    assert processes.run_function(get_backend_module, PYTHONPATH=path) == "graphconv.torch.backend"


def test_ddp_gradients_match_full_batch_gradients(tmp_path):
    def run_rank(rank, rendezvous_path):
        import copy

        import torch
        from torch import distributed, nn

        import graphconv.torch

        torch._inductor.config.cpp.vec_isa_ok = False
        distributed.init_process_group("gloo", f"file://{rendezvous_path}", rank=rank, world_size=2)
        torch.manual_seed(0)

        class Model(nn.Sequential):  # Under DDP, Dynamo skips torch's built-in forward methods.
            def forward(self, x):
                return self[1](self[0](x))

        model = Model(*(nn.Conv2d(192, 192, 3, bias=False) for _ in range(2)))
        eager_model, x = copy.deepcopy(model), torch.randn(2, 2, 192, 5, 5)
        # Each layer fills a bucket, so torch.compile splits the graph between them.
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        with graphconv.torch.fusions() as reported:
            torch.compile(parallel, backend="graphconv")(x[rank]).mean().backward()
        eager_model(x.flatten(0, 1)).mean().backward()
        distributed.destroy_process_group()
        pairs = zip(model.parameters(), eager_model.parameters(), strict=True)
        return len(reported), max((p.grad - q.grad).abs().max().item() for p, q in pairs)

    environment = {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    ranks = [
        processes.start_function(run_rank, r, str(tmp_path / "ranks"), **environment)
        for r in (0, 1)
    ]
    for fusion_count, error in [processes.wait_for_result(rank) for rank in ranks]:
        assert fusion_count == 5 and error < 1e-6


@backends.run_on("torch_cuda")
def test_each_call_follows_torch_tf32_setting(backend, plan_keys):
    compiled = torch.compile(nn.Conv2d(8, 8, 1).cuda(), backend="graphconv")
    for allow_tf32 in (True, False):
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            compiled(make_images("cuda"))
        assert plan_keys[-1].allow_tf32 is allow_tf32


@backends.run_on("torch_cuda")
def test_reduce_overhead_mode_replays_fused_calls(backend, plan_keys):
    model = ResidualBlock().cuda().eval()
    compiled = torch.compile(model, backend="graphconv", mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            plan_keys.clear()
            x = make_images("cuda")
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
    assert not plan_keys  # The last call was a replay.


@backends.on_torch
def test_cpp_wrapper_result_matches_eager(backend):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).to(backend.device)
    compiled = torch.compile(model, backend="graphconv", options={"cpp_wrapper": True})
    x = make_images(backend.device)

    with fusions() as reported, torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
    assert [fusion.operations for fusion in reported] == [("conv", "bias", "relu")]


def test_scalars_outside_the_epilogue_range_are_not_fused():
    x, w = torch.full((1, 2, 2, 2), -1e-30), torch.ones(2, 2, 1, 1)

    def run_layers(x):
        return (
            F.conv2d(x, w) * 1e25 * 1e25,
            F.conv2d(x * 1e30 * 1e30, w) * 1e-25 * 1e-25 * 1e20,
            F.leaky_relu(F.conv2d(x * 2, w), 1e-50),
        )

    assert compile_and_compare(run_layers, x) == ["conv + scale", "conv + scale", "conv"]


@pytest.mark.parametrize("freezing", [False, True])
def test_fused_scalars_are_not_rounded_to_float16(freezing):
    x, w = torch.full((1, 1, 2, 2), -200.0).half(), torch.full((1, 1, 1, 1), 300.0).half()

    def run_layers(x):
        return F.conv2d(x, w) + 70000, F.conv2d(x * 2**-17, w) * 1000

    with torch._inductor.config.patch(freezing=freezing), fusions() as reported, torch.no_grad():
        shifted, scaled = torch.compile(run_layers, backend="graphconv")(x)

    assert [fusion.operations for fusion in reported] == [("conv", "shift"), ("conv", "scale")]
    torch.testing.assert_close(shifted, torch.full_like(x, 10000))
    torch.testing.assert_close(scaled, torch.full_like(x, -60000 * 2**-17 * 1000))


def test_compiled_function_accepts_changing_int_and_float_scales():
    x, w = make_images(), torch.randn(8, 8, 1, 1)
    compiled = torch.compile(
        lambda alpha: graphconv.conv2d(x, w, alpha=alpha), backend="eager", fullgraph=True
    )
    for alpha in (2, 3, 0, 0.5, 0.25):
        torch.testing.assert_close(compiled(alpha), alpha * F.conv2d(x, w))


@backends.on_torch
def test_fx_wrapper_result_matches_eager(backend):
    # Channels-last operands need no copy, for which that wrapper has no kernel on the CPU.
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU())
    model = model.to(backend.device, memory_format=torch.channels_last)
    x = make_images(backend.device).contiguous(memory_format=torch.channels_last)
    # In torch 2.11, that wrapper rejects Inductor's own assertions.
    options = {"fx_wrapper": True, "size_asserts": False, "alignment_asserts": False}
    compiled = torch.compile(model, backend="graphconv", options=options)

    with fusions() as reported, torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
    assert [fusion.operations for fusion in reported] == [("conv", "bias", "relu")]
