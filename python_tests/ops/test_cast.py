import torch

from mbaops.ops.cast import cast_together


def test_cast_together_equals_casting_each():
    used, unused = torch.randn(2, 3, requires_grad=True), torch.randn(4, requires_grad=True)
    fixed, cast = torch.randn(5), torch.randn(2).half()
    tensors = [used, None, unused, fixed, cast]
    copies = cast_together(tensors, torch.float16)
    torch.testing.assert_close(copies, [t if t is None else t.half() for t in tensors])
    assert copies[4] is cast and not copies[3].requires_grad
    for create_graph in (True, False):
        grads = torch.autograd.grad(
            copies[0].square().sum(), (used, unused), allow_unused=True, create_graph=create_graph
        )
        torch.testing.assert_close(grads, (2 * used.half().float(), None))
        assert grads[0].requires_grad == create_graph
