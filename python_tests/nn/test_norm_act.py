import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mbaops.nn.norm_act import norm_act


def randomised(norm):
    for tensor in (*norm.parameters(), *norm.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_follows_the_module_over_several_steps(kind, options, training):
    ours = randomised(kind(5, **options)).train(training)
    stock = nn.BatchNorm2d(5, **options).train(training)
    stock.load_state_dict(ours.state_dict())
    for _ in range(3):
        x = torch.randn(2, 5, 4, 9)
        torch.testing.assert_close(norm_act(x, ours, nn.ReLU()), stock(x).relu())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    "act",
    [
        None,
        nn.Identity(),
        nn.ReLU6(),
        nn.PReLU(),
        nn.PReLU(5),
        nn.Hardswish(),
        nn.SiLU(),
        nn.GELU(),
    ],
    ids=str,
)
@pytest.mark.parametrize("norm", [None, nn.BatchNorm2d(5), nn.GroupNorm(1, 5)], ids=str)
def test_any_norm_and_activation(norm, act):
    parts = [torch.randn(2, c, 4, 9, requires_grad=True) for c in (2, 3)]
    residual = torch.randn(2, 5, 4, 9, requires_grad=True)
    modules = nn.ModuleList(module or nn.Identity() for module in (norm, act))
    leaves, grad = [*parts, residual, *modules.parameters()], torch.randn(2, 5, 4, 9)
    outs = (
        norm_act(parts, norm, act, residual),
        modules[1](modules[0](torch.cat(parts, 1)) + residual),
    )
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in outs))


def test_one_value_per_channel_uses_the_running_statistics():
    norm = randomised(nn.BatchNorm2d(5))
    before, x = copy.deepcopy(norm).eval(), torch.randn(1, 5, 1, 1)
    torch.testing.assert_close(norm_act(x, norm), before(x))
    torch.testing.assert_close(norm.state_dict(), before.state_dict())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("dtype", "kept"),
    [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2],
    ids=str,
)
def test_the_kernel_updates_the_buffers_as_stock_does(backend, layout, dtype, kept):
    norm = randomised(nn.BatchNorm2d(21, momentum=None)).to(backend, kept)
    ours, stock = copy.deepcopy(norm), copy.deepcopy(norm)
    for _ in range(2):
        x = (torch.randn(2, 21, 3, 5) + 1).to(backend, dtype, memory_format=layout)
        norm_act(x.split([16, 5], 1), ours)
        stock(x)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert [b._version for b in ours.buffers()] == [b._version for b in stock.buffers()]


@pytest.mark.parametrize("how", ["checkpoint", "compile", "strided", "double_backward"])
def test_the_buffers_move_as_often_as_stock_moves_them(how):
    x, states = torch.randn(2, 3, 4, 5, requires_grad=True), []
    for run in (lambda x, norm: norm_act(x, norm, nn.ReLU()), lambda x, norm: norm(x).relu()):
        norm = nn.BatchNorm2d(3)
        if how == "strided":
            norm.running_mean, norm.running_var = torch.ones(3, 2).unbind(1)
        elif how == "compile":
            run = torch.compile(run, backend="aot_eager", fullgraph=True)
        out = checkpoint(run, x, norm, use_reentrant=False) if how == "checkpoint" else run(x, norm)
        torch.autograd.grad(out.square().sum(), x, create_graph=how == "double_backward")
        states.append(norm.state_dict())
    torch.testing.assert_close(*states)


def test_hooks_run():
    norm, act, seen = nn.BatchNorm2d(2), nn.ReLU(), []
    for module in norm, act:
        module.register_forward_hook(lambda module, *_: seen.append(module))
    norm_act(torch.randn(2, 2, 3, 3), norm, act)
    assert seen == [norm, act]


def test_a_residual_broadcasts():
    norm, x, residual = nn.BatchNorm2d(2).eval(), torch.randn(2, 2, 3, 3), torch.randn(2, 2, 1, 1)
    torch.testing.assert_close(norm_act(x, norm, nn.ReLU(), residual), (norm(x) + residual).relu())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_mean_costs_the_variance_no_digits(layout):
    x = (torch.randn(4, 3, 40, 50) + 1e4).contiguous(memory_format=layout)
    norm = nn.BatchNorm2d(3, momentum=1.0)
    norm_act(x, norm)
    expected = x.double().var((0, 2, 3))
    torch.testing.assert_close(norm.running_var.double(), expected, rtol=1e-5, atol=0)


def test_backward_keeps_no_map_but_the_input():
    x, saved = torch.randn(2, 4, 5, 5, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm_act(x, nn.BatchNorm2d(4), nn.PReLU(4))
    assert [t.data_ptr() for t in saved if t.dim() == 4] == [x.data_ptr()]


def test_a_second_batch_leaves_the_first_graph_valid():
    norm, x = nn.BatchNorm2d(2), torch.randn(2, 2, 3, 3, requires_grad=True)
    out = norm_act(x[:1, :, :1, :1], norm).sum() + norm_act(x, norm).square().sum()
    out.backward()
    assert x.grad.isfinite().all()


def test_autocast_joins_maps_of_two_dtypes():
    norm, parts = nn.BatchNorm2d(4), [torch.randn(2, 2, 3, 3).bfloat16(), torch.randn(2, 2, 3, 3)]
    with torch.autocast("cpu", torch.bfloat16):
        out = norm_act(parts, norm)
    torch.testing.assert_close(out, norm(torch.cat(parts, 1).bfloat16()))


def test_a_differentiable_gradient_of_the_residual_alone():
    norm, x = nn.BatchNorm2d(2).requires_grad_(False), torch.randn(2, 2, 3, 3)
    residual = torch.randn_like(x, requires_grad=True)
    out = norm_act(x, norm, residual=residual)
    torch.testing.assert_close(torch.autograd.grad(out, residual, x, create_graph=True)[0], x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("pixel", [0, 1 / 14, 0.5, 1])
def test_an_outlier_anywhere_costs_the_result_no_digits(backend, layout, pixel):
    x = torch.rand(1, 4, 257 * 257) * 0.01
    x[:, :, int(pixel * (257 * 257 - 1))] = 1e4
    x = x.view(1, 4, 257, 257).to(backend, memory_format=layout)
    expected = nn.functional.batch_norm(x.double(), None, None, training=True)
    out = norm_act(x, nn.BatchNorm2d(4).to(backend))
    assert (out - expected).norm() < 1e-5 * expected.norm()
