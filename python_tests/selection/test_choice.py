import pytest
import torch

import mbaops
from mbaops.ops import depthwise_conv2d
from mbaops.selection import candidates, explain, force
from mbaops.selection.defaults import DEFAULTS
from python_tests.nn.test_forms import FORMS
from python_tests.ops.contract import RawCalls, all_specs


def convolve(x=None):
    x = torch.randn(1, 4, 9, 40) if x is None else x
    return depthwise_conv2d(x, torch.ones(4, 1, 3, 3), padding=1)


def test_the_table_and_the_ops_name_the_same_candidates():
    known = candidates()
    assert known.keys() == DEFAULTS.keys()
    for op, names in known.items():
        assert "stock" in names
        assert {"stock", *(rule.candidate for rule in DEFAULTS[op])} == set(names), op


def test_every_choice_has_its_candidates_forced_somewhere():
    under_contract = {op for spec in all_specs() for op in spec.choices.split()}
    in_test_upcast = {"dense_conv_precision", "mrb_precision"}
    assert {*under_contract, *FORMS, *in_test_upcast} == set(candidates())


def test_an_explanation_names_the_candidate_and_the_reason():
    with explain() as decisions, RawCalls() as recorder:
        convolve()
        with force(depthwise="transposed"):
            convolve()
        with force(depthwise="nhwc"):
            convolve()
        with mbaops.use_reference():
            convolve()
    assert [decision.candidate for decision in decisions] == ["nchw", "transposed", "nchw", "stock"]
    assert [op.name() for op, _ in recorder.calls] == [
        f"mbaops::depthwise_{name}_forward" for name in ("nchw", "transposed", "nchw")
    ]
    default, forced, refused, _ = (decision.reason for decision in decisions)
    assert (default, forced) == ("default: rows fill the vectors", "forced")
    assert refused.startswith("the forced nhwc cannot run this")
    assert decisions[0].problem.shape == (1, 4, 9, 40)
    assert "transposed   forced" in str(decisions)


def test_forcing_nests_and_ends_with_its_block():
    with explain() as decisions:
        with pytest.raises(KeyError), force(depthwise="stock"):
            with force(depthwise="transposed"):
                convolve()
            convolve()
            raise KeyError
        convolve()
    assert [decision.candidate for decision in decisions] == ["transposed", "stock", "nchw"]


@pytest.mark.parametrize(
    ("names", "message"),
    [({"depth": "stock"}, "no op is named 'depth'"), ({"resize": "nchw"}, "choose from stock, k")],
)
def test_an_unknown_name_is_refused(names, message):
    with pytest.raises(ValueError, match=message), force(**names):
        pass


def test_a_compiled_function_follows_a_forced_candidate():
    compiled, x = torch.compile(convolve, fullgraph=True, backend="eager"), torch.randn(1, 4, 9, 40)
    for name in ("nchw", "transposed", "nchw"):
        with force(depthwise=name):
            compiled(x)
            with torch.profiler.profile() as profile:
                compiled(x)
        assert f"mbaops::depthwise_{name}_forward" in {event.name for event in profile.events()}


def test_one_graph_for_any_size_chooses_as_it_runs():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    layer = mbaops.nn.DepthwiseConv2d(16, 5, padding=2).requires_grad_(False)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    chosen = []
    for function in (layer, compiled):
        with explain() as decisions:
            for size in ((6, 7), (900, 1000)):
                function(torch.randn(2, 16, *size))
        chosen.append([decision.candidate for decision in decisions])
    assert chosen == [["transposed", "nchw"]] * 2
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["espnet_dbaspp", "deeplabv3plus_mba"])
@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_network_makes_the_same_choices(name, training):
    options = {"p": 1, "q": 1} if "espnet" in name else {"backbone": "resnet10t"}
    model, x = mbaops.create_model(name, 3, **options), torch.randn(2, 3, 160, 256)
    model = model if training else mbaops.freeze(model)
    torch.compiler.reset()
    chosen = []
    for function in (model, torch.compile(model, fullgraph=True, backend="eager")):
        with explain() as decisions, torch.set_grad_enabled(training):
            out = function(x)
            if training:
                out.sum().backward()
        chosen.append({(d.op, d.candidate) for d in decisions if d.op != "change_layout"})
    assert chosen[0] == chosen[1]


def test_forcings_may_end_in_any_order():
    first, second = force(depthwise="stock"), force(depthwise="transposed")
    with explain() as decisions:
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        convolve()
        second.__exit__(None, None, None)
        convolve()
    assert decisions[0][1:3] == ("transposed", "forced") and "forced" not in decisions[-1].reason


def test_a_stock_norm_compiles_for_any_size():
    block, x = mbaops.nn.ESP(20), torch.randn(2, 20, 9, 11)
    with force(esp="stock", norm_act="stock"):
        compiled = torch.compile(block, backend="eager", dynamic=True, fullgraph=True)
        torch.testing.assert_close(compiled(x), block(x))
