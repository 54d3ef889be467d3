"""FlopCounterMode counts graphconv's convolutions as it counts torch's."""

import pytest

import graphconv
from tests.support import processes

torch = pytest.importorskip("torch")
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


def count_flops(function, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **keywords)
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("prefix", ["conv", "conv_transpose"])
def test_forward_count_matches_torch(prefix, rank, device):
    x, w = (
        torch.ones(2, 6, *[7] * rank, device=device),
        torch.ones(6, 3, *[3] * rank, device=device),
    )
    actual, expected = (
        count_flops(getattr(module, f"{prefix}{rank}d"), x, w, stride=2, padding=1, groups=2)
        for module in (graphconv, torch.nn.functional)
    )
    assert actual == expected > 0


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_backward_count_matches_torch(name):
    x, w = torch.ones(2, 4, 7, 7, requires_grad=True), torch.ones(4, 4, 3, 3, requires_grad=True)

    def run_step(module):
        getattr(module, name)(x, w, stride=2).sum().backward()

    assert count_flops(run_step, graphconv) == count_flops(run_step, torch.nn.functional) > 0


def test_plan_and_call_with_out_are_counted_once():
    x, w = torch.ones(2, 4, 7, 7), torch.ones(3, 4, 3, 3)
    plan, out = graphconv.plan(graphconv.conv_graph(x, w)), torch.conv2d(x, w)
    expected = count_flops(torch.conv2d, x, w)

    assert count_flops(plan, x, w) == expected
    assert count_flops(graphconv.conv2d, x, w, out=out) == expected


def test_first_call_of_a_process_is_counted():
    def count_first_call():
        import torch
        from torch.utils.flop_counter import FlopCounterMode

        import graphconv

        with FlopCounterMode(display=False) as counter:
            graphconv.conv2d(torch.ones(1, 2, 5, 5), torch.ones(4, 2, 3, 3))
        return counter.get_total_flops()

    assert processes.run_function(count_first_call) == 2 * (4 * 3 * 3) * (2 * 3 * 3)
