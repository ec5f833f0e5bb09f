import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import mbaops


def block(width=16, activation=nn.ReLU6):
    model = nn.Sequential(
        nn.Conv2d(width, 2 * width, 1, bias=False),
        nn.BatchNorm2d(2 * width),
        activation(inplace=True),
        nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width),
        nn.BatchNorm2d(2 * width, momentum=None),
        activation(),
        nn.Conv2d(2 * width, width, 1),
        nn.BatchNorm2d(width),
    )
    for norm in model[1], model[4], model[7]:
        for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return model


def pair(model):
    patched = copy.deepcopy(model)
    mbaops.patch(patched)
    return model, patched


def kernels_used(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name[8:] for event in profile.events() if event.name.startswith("mbaops::")}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def x():
    return torch.randn(2, 16, 9, 11)


def test_nothing_but_the_class_changes(x):
    model = block()
    model[3].note = "mine"
    modules, parameters = list(model.modules()), list(model.parameters())
    keys, before = list(model.state_dict()), pickle.dumps(model)
    report = mbaops.patch(model)
    assert report.replaced["3"] == "depthwise convolution"
    assert "inverted residual block: (the model)" in str(report)
    assert all(a is b for a, b in zip(model.modules(), modules, strict=True))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys and model[3].note == "mine"
    assert isinstance(model[3], nn.Conv2d)
    assert not kernels_used(lambda: block()(x))

    again = mbaops.patch(model)
    assert not again.replaced and again.skipped["3"] == "already patched"
    mbaops.unpatch(model)
    assert [type(module) for module in model.modules()] == [type(m) for m in block().modules()]
    assert b"mbaops" not in pickle.dumps(model) and len(pickle.dumps(model)) == len(before)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.ELU])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_training_and_evaluation_are_unchanged(x, activation, layout):
    stock, patched = pair(block(activation=activation))
    x, grad = x.contiguous(memory_format=layout), torch.randn_like(x)
    for training in (True, True, False):
        outputs = [model.train(training)(x) for model in (patched, stock)]
        assert_close(*outputs)
        assert outputs[0].stride() == outputs[1].stride()
        pairs = zip(outputs, (patched, stock), strict=True)
        assert_close(*(torch.autograd.grad(out, list(m.parameters()), grad) for out, m in pairs))
        assert_close(patched.state_dict(), stock.state_dict())
    with torch.no_grad():
        assert_close(patched(x), stock(x))
        assert_close(mbaops.freeze(patched)(x), stock(x))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.PReLU])
def test_inference_on_large_maps_is_unchanged(activation):
    stock, patched = pair(block(activation=lambda **_: activation()).eval())
    x = torch.randn(1, 16, 96, 96)
    with torch.no_grad():
        assert_close(patched(x), stock(x))


def test_a_wide_linear_layer_runs_on_the_matrix_kernel():
    stock, patched = pair(nn.Sequential(nn.Linear(64, 256), nn.ReLU(inplace=True)))
    x = torch.randn(2, 5, 7, 64, requires_grad=True)
    assert kernels_used(lambda: assert_close(patched(x), stock(x))) == {"gemm"}
    assert_close(*(torch.autograd.grad(m(x).sum(), [x, *m.parameters()]) for m in (patched, stock)))


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({"scale_factor": 4, "align_corners": True}, True),
        ({"scale_factor": (2, 3)}, True),
        ({"scale_factor": 1.7}, False),
        ({"size": (20, 30)}, False),
    ],
)
def test_bilinear_upsampling_is_unchanged(x, options, is_ours):
    stock, patched = pair(nn.Upsample(mode="bilinear", **options))
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert ("resize" in kernels_used(lambda: assert_close(patched(x), stock(x)))) == is_ours
    assert patched(x).stride() == stock(x).stride()
    assert_close(*(torch.autograd.grad(m(x).square().sum(), x) for m in (patched, stock)))


def test_a_global_pool_keeps_its_gradient_channels_last(x):
    stock, patched = pair(nn.AdaptiveAvgPool2d(1))
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_close(patched(x), stock(x))
    assert patched(x).stride() == stock(x).stride()
    grads = [torch.autograd.grad(m(x).square().sum(), x)[0] for m in (patched, stock)]
    assert_close(*grads)
    assert grads[0].stride(1) == 1  # dense, or in torch 2.16 broadcast over the pixels


def test_a_channels_last_weight_takes_an_nchw_map_to_the_matrix_kernel():
    stock, patched = pair(nn.Conv2d(64, 64, 1).to(memory_format=torch.channels_last))
    x = torch.randn(2, 64, 16, 17, requires_grad=True)
    assert "conv_gemm" in kernels_used(lambda: assert_close(patched(x), stock(x)))
    assert patched(x).stride() == stock(x).stride()
    assert_close(*(torch.autograd.grad(m(x).square().sum(), x) for m in (patched, stock)))


def test_upsampling_and_pooling_compile_into_one_graph(x):
    up = nn.Upsample(scale_factor=2, mode="bilinear")
    stock, patched = pair(nn.Sequential(up, nn.Tanh(), nn.AdaptiveAvgPool2d(1)))
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True, dynamic=True)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_close(compiled(x), stock(x))
    assert_close(*(torch.autograd.grad(99 * m(x).sum(), x) for m in (compiled, stock)))


def test_a_global_hook_sees_every_layer(x):
    called = []
    with nn.modules.module.register_module_forward_hook(lambda *args: called.append(args[0])):
        _, patched = pair(block())
        patched(x)
    assert called == [*patched, patched]


def test_the_kernels_run(x):
    _, patched = pair(block(activation=nn.Hardswish))
    assert kernels_used(lambda: patched(x)) >= {"depthwise_nhwc_forward", "norm_act_tracking"}
    with torch.no_grad():
        assert kernels_used(lambda: patched.eval()(x)) - {"change_layout"} == {"mrb_forward"}
        with mbaops.use_reference():
            assert not kernels_used(lambda: patched(x))
    assert not any(isinstance(m, nn.BatchNorm2d) for m in mbaops.freeze(patched).modules())
    stock, wide = pair(nn.Conv2d(64, 64, 3, padding="same", dilation=2))
    x = torch.randn(1, 64, 32, 32)
    assert "conv_winograd" in kernels_used(lambda: wide(x))
    assert_close(wide(x), stock(x))


@pytest.mark.parametrize("index", range(8))
def test_a_hook_sees_what_it_saw_before(x, index):
    seen = []
    for model in pair(block(activation=nn.Hardswish).eval()):
        model[index].register_forward_hook(lambda _, __, out: seen.append(out.clone()) or out + 1)
        with torch.no_grad():
            seen.append(model(x))
    assert_close(seen[2:], seen[:2])


def test_later_edits_take_effect(x):
    stock, patched = pair(block().eval())
    for model in (stock, patched):
        model[3].dilation = model[3].padding = (2, 2)
        model[3].weight.data.mul_(2)
        model[5] = nn.Tanh()
        parametrize.register_parametrization(model[0], "weight", nn.Sigmoid())
    with torch.no_grad():
        assert_close(patched(x), stock(x))
        mbaops.unpatch(patched)
        assert not kernels_used(lambda: assert_close(patched(x), stock(x)))


def test_what_cannot_be_proved_equal_is_left_alone():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)

    class Renamed(nn.Conv2d):
        pass

    def depthwise(cls=nn.Conv2d, **options):
        return cls(8, 8, 3, padding=1, groups=8, **options)

    wrapped = depthwise()
    wrapped.forward = lambda x: x
    layers = {
        "own forward": depthwise(Standardised),
        "forward was replaced": wrapped,
        "padding mode": depthwise(padding_mode="reflect"),
        "parametrised": parametrizations.weight_norm(depthwise()),
        "wrapped weight": nn.utils.spectral_norm(depthwise()),
        "grouped": nn.Conv2d(8, 16, 3, groups=8),
        "as fast": nn.Conv2d(3, 64, 7),
        "lazy": nn.LazyConv2d(8, 3),
    }
    classes = [type(layer) for layer in layers.values()]
    report = mbaops.patch(nn.ModuleDict({**layers, "renamed": depthwise(Renamed)}))
    assert list(report.replaced) == ["renamed"]
    assert all(reason in report.skipped[reason] for reason in layers)
    assert [type(layer) for layer in layers.values()] == classes


def test_our_own_modules_keep_their_own_fusion():
    report = mbaops.patch(nn.Sequential(mbaops.nn.ESP(64, separable=True)))
    assert (report.replaced, report.skipped) == ({}, {"0": "an mbaops module"})


def test_other_inputs_behave_as_before():
    stock, patched = pair(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ReLU()))
    for x in (torch.randn(4, 5, 5), torch.randn(0, 4, 5, 5)):
        assert_close(patched(x), stock(x))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        pair(block())[1](torch.randn(1, 16, 1, 1))


def test_a_patched_model_survives_copies_autocast_and_tracing(x):
    stock, patched = pair(block().eval())
    for clone in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert kernels_used(lambda clone=clone: assert_close(clone(x), stock(x)))
    assert_close(torch.fx.symbolic_trace(patched)(x), stock(x))
    assert_close(patched[3:5](x.repeat(1, 2, 1, 1)), stock[3:5](x.repeat(1, 2, 1, 1)))
    exact = stock(x)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = patched(x), stock(x)
    ours.sum().backward()
    assert ours.dtype == theirs.dtype and patched[3].weight.grad.dtype == torch.float32
    assert F.mse_loss(ours.float(), exact) < 1.5 * F.mse_loss(theirs.float(), exact)


def test_a_patched_model_compiles_as_one_graph(x):
    stock, patched = pair(block())
    stock[4].momentum = patched[4].momentum = 0.1  # A cumulative average breaks any graph.
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    grad = torch.randn_like(x)
    for model in (compiled, stock):
        model(x).backward(grad)
    assert_close(patched[3].weight.grad, stock[3].weight.grad)
    assert_close(patched.state_dict(), stock.state_dict())
    with torch.no_grad():
        assert_close(compiled.eval()(x), stock.eval()(x))


def test_a_patched_model_exports_to_standard_onnx(x):
    onnxruntime = pytest.importorskip("onnxruntime")
    stock, patched = pair(block().eval())
    proto = torch.onnx.export(
        patched, (x,), input_names=["x"], dynamo=True, verbose=False
    ).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    (out,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), stock(x))


def test_a_patched_model_trains_under_ddp(x):
    stock, patched = pair(block())
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        for model in (nn.parallel.DistributedDataParallel(patched), stock):
            for _ in range(2):
                (model(x) * x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(patched[3].weight.grad, stock[3].weight.grad, rtol=1e-3, atol=1e-3)
    synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(patched).eval()
    assert_close(synchronised(x), stock.eval()(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_pooled_map_keeps_its_values_and_memory_format(layout):
    stock, patched = pair(nn.Sequential(nn.Conv2d(32, 16, 1), nn.ReLU(inplace=True)))
    x = torch.empty(3, 32, 1, 1, memory_format=layout).normal_().requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), [x, *m.parameters()]) for m in (patched, stock)))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_close(patched(x), stock(x))
            assert patched(x).stride() == stock(x).stride()


def test_a_block_whose_middle_is_grouped_is_no_mrb(x):
    layers = [nn.Conv2d(16, 64, 1), nn.Conv2d(64, 32, 3, padding=1, groups=32), nn.Conv2d(32, 8, 1)]
    stock, patched = pair(
        nn.Sequential(layers[0], nn.Hardswish(), layers[1], nn.Hardswish(), layers[2])
    )
    assert_close(patched(x), stock(x))
