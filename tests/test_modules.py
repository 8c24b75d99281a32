"""Every module in PyTorch's ModuleInfo database against eager, with sizes that vary, and then under autocast too.

`make opinfo` runs them all, and a plain run takes two.
"""

import contextlib
import copy
import os
import random

import pytest
import torch
from oracle import compiled_variants, strict
from torch.utils._pytree import tree_leaves, tree_map_only

import foregrad

with torch.backends.__allow_nonbracketed_mutation():  # the import would lock torch.backends for every other test
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.slow

MODULES = {info.formatted_name: info for info in module_db if not info.is_lazy}
IS_FULL = bool(os.environ.get("FOREGRAD_TEST_FULL"))
SAMPLES, SLICE = 2, ["nn_CTCLoss", "nn_MultiLabelMarginLoss"]


def observe(module, run, given, precision):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (given.args, given.kwargs)
    )
    torch.manual_seed(0)
    with precision:
        results = [item for item in tree_leaves(run(*args, **kwargs)) if isinstance(item, torch.Tensor)]
    leaves = [x for x in tree_leaves((args, kwargs, [*module.parameters()])) if getattr(x, "requires_grad", False)]
    if (roots := [x for x in results if x.requires_grad]) and leaves:
        tangents = [torch.randn(x.shape, dtype=x.dtype) for x in roots]
        results += filter(torch.is_tensor, torch.autograd.grad(roots, leaves, tangents, allow_unused=True))
    return [*results, *module.buffers()]


@pytest.mark.parametrize("is_cast", [False, True])
@pytest.mark.parametrize("name", MODULES if IS_FULL else SLICE)
def test_module(name, is_cast):
    info, precision = MODULES[name], torch.autocast("cpu") if is_cast else contextlib.nullcontext()
    samples = [*info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)]
    for sample in random.Random(is_cast).sample(samples, min(SAMPLES, len(samples))):
        eager = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        ours, given = copy.deepcopy(eager), sample.forward_input
        try:
            wanted = observe(eager, eager, given, precision)
        except RuntimeError:  # some have no kernel for what autocast gives them
            with pytest.raises(RuntimeError):
                observe(ours, strict(ours, dynamic=True, fallback=True), given, precision)
            continue
        with compiled_variants() as variants:
            found = observe(ours, foregrad.compile(ours, dynamic=True, options={"fallback": False}), given, precision)
        assert variants
        assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in wanted], sample.desc
        for got, want in zip(found, wanted, strict=True):
            size = float(want.detach().double().nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
            bound = (0.04 if is_cast else 1e-4) * max(size, 1)
            torch.testing.assert_close(got, want, rtol=0, atol=bound, equal_nan=True)


def test_a_pseudoinverse_has_eagers_dtype_under_autocast():
    function, x = torch.autocast("cpu")(torch.linalg.pinv), torch.randn(3, 4)
    with pytest.warns(foregrad.FallbackWarning, match="pseudoinverse"):
        torch.testing.assert_close(strict(function, fallback=True)(x), function(x))
