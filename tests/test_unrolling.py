from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, leaf, sampled, strict, uncached

from foregrad.backends.cpu import kernels
from foregrad.kernel import unroll

pytestmark = pytest.mark.cpu_only

CASES = {
    "whole groups of vectors": (lambda x, w: F.gelu(x * w), (128, 512)),
    "row sums, column sums and a tail": (lambda x, w: (x.tanh() * w).softmax(-1), (300, 251)),
    "tiles of one long row": (lambda x, w: x.sigmoid() * w, (70_001,)),
    "two axes in a row": (lambda x, w: (x * w)[..., 1:].logsumexp((1, 2)), (80, 9, 102)),
    "float64": (lambda x, w: (x.double() * w).exp().sum(-1), (700, 99)),
}


@pytest.mark.parametrize("dynamic", sampled([False, True], 1))
@pytest.mark.parametrize("name", CASES)
def test_no_bit_changes(name, dynamic):
    function, shape = CASES[name]
    inputs = leaf(*shape), leaf(shape[-1])
    gradient = torch.randn_like(function(*inputs))

    def train(function):
        return (result := function(*inputs)), *torch.autograd.grad(result, inputs, gradient)

    with uncached():
        with mock.patch.object(unroll, "_jammed", wraps=unroll._jammed) as jammed:
            got = train(strict(function, dynamic=dynamic))
        with mock.patch.object(kernels, "unroll_math", side_effect=lambda function, *_: function) as skipped:
            plain = train(strict(function, dynamic=dynamic))
    assert jammed.called
    assert skipped.called
    assert all(map(torch.equal, got, plain))
    compare(train(function), got)
