"""The rules that run on meta tensors give what FakeTensor does."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import leaf, strict

from foregrad.capture import shapes
from foregrad.capture.operators import facts_of

pytestmark = pytest.mark.cpu_only


class Traced(BaseException):
    """Ends a compilation, as its kernels are not needed."""


def many_operators(x, weight, table, labels):
    rows = x.flatten(0, 2)
    images = F.batch_norm(x, None, None, weight[0], None, True), F.layer_norm(x, [4], weight[1], weight[2])
    matrices = rows @ weight.t(), torch.addmm(weight[0], rows, weight), F.embedding(labels, table)
    batches = x[0] @ x[1], torch.baddbmm(x[0], x[1], x[0]), torch.cat([x[:, 1:], x], 1), x.softmax(1), x.mean(2)
    others = torch.ops.aten._safe_softmax(x, -1), F.cross_entropy(weight, labels)
    return sum(result.sin().sum() for result in (*images, *matrices, *batches, *others))


def test_meta_tensors_give_the_same_types():
    seen, from_rule = set(), shapes._from_rule

    def both(call, types, symbols):
        found = from_rule(call, types, symbols)
        if shapes._ignores_device(call, types):
            with mock.patch.object(shapes, "_ignores_device", lambda *_: False):
                assert found == from_rule(call, types, symbols)
            seen.add(facts_of(call.op).packet)
        return found

    shapes._predict_static.cache_clear()
    with mock.patch.object(shapes, "_from_rule", both):
        for dtype in torch.float32, torch.float64, torch.bfloat16:
            for order in (0, 1, 2, 3), (0, 3, 1, 2):
                x, weights = leaf(2, 4, 4, 4, dtype=dtype).permute(order), [leaf(4, 4, dtype=dtype) for _ in range(2)]
                with pytest.raises(Traced), mock.patch("foregrad.jit.variant._planned", side_effect=Traced):
                    strict(many_operators)(x, *weights, torch.tensor([0, 3, 1, 1]))
    assert seen == shapes._ALIKE_EVERYWHERE | shapes._NORMALIZING
