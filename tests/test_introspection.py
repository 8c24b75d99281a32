"""What a function asks about its tensors is answered as in eager, though it is traced on placeholders."""

import pytest
import torch
from oracle import as_eager, check_scenario, directly, leaf, strict
from torch import nn

import foregrad
from foregrad.errors import FallbackWarning, Unsupported


@as_eager
def test_the_class_of_a_tensor(wrap):
    def function(x):
        y = x * (2 if type(x) is torch.Tensor else 3)
        return y, type(y).__name__, x.__class__.__name__, [kind.__name__ for kind in map(type, [x, x.detach()])]

    run = wrap(function)
    return run(torch.ones(2, requires_grad=True)), run(nn.Parameter(torch.ones(2)))


@directly
def test_whether_a_tensor_is_an_inference_tensor(wrap):
    run, usual = (
        wrap(lambda x: (x + 1, x.is_inference(), x[0].is_inference(), torch.is_inference(x + 1))),
        torch.ones(2),
    )
    with torch.inference_mode():
        inference = torch.ones(2)
        inside = run(usual), run(inference)
    return inside, run(usual), run(inference)


def test_a_write_to_an_inference_tensor_needs_inference_mode():
    def inside(x):
        with torch.inference_mode():
            return x.add_(1) * 2

    run = foregrad.aot_function(lambda x: x[0].add_(1) * 2)
    with torch.inference_mode():
        x = torch.ones(2)
        assert run(x) == 4
    assert run(torch.ones(2)) == 4
    assert strict(inside)(x).tolist() == [6, 4]
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        run(x)


@directly
def test_a_module_that_is_first_met_in_inference_mode(wrap):
    teacher, x = nn.Linear(3, 3), torch.randn(3, requires_grad=True)

    def function(x):
        with torch.inference_mode():
            target = teacher(x)
        return (x * target.clone()).sum()

    return torch.autograd.grad(wrap(function)(x), x)


@as_eager
def test_a_cache_that_is_filled_outside_inference_mode_can_be_trained_with(wrap):
    cache, x = {}, leaf(2)

    def function(x):
        if not cache:
            with torch.inference_mode(False):
                cache["angles"] = torch.arange(2.0).cos()
        return x * cache["angles"]

    run = wrap(function)
    with torch.inference_mode():
        run(torch.ones(2))
    return torch.autograd.grad(run(x).sum(), x)


def test_the_version_and_the_base_behind_dynamo():
    def scenario(wrap):
        run, x = wrap(lambda x: x * 2 if x._version != 0 else x * 3), torch.ones(2)
        return run(x), run(x.add_(1)), wrap(lambda x: x._base.sum())(torch.ones(6)[:2])

    check_scenario(scenario, "dynamo")


@directly
def test_attributes_that_the_caller_set(wrap):
    run = wrap(lambda x: (x * x.__dict__.get("scale", 1), vars(x).get("scale"), isinstance(x, nn.Buffer)))
    tagged = torch.ones(2)
    tagged.scale = 5
    return run(torch.ones(2)), run(tagged), run(nn.Buffer(torch.ones(2)))


@directly
def test_is_set_to(wrap):
    x = torch.ones(3)
    return wrap(lambda a, b: (a + 1, a.is_set_to(b), a.is_set_to(a[1:]), a.is_set_to(a + 1)))(x, x)


def retaining():
    (result := leaf(2) * 2).retain_grad()
    return result


@pytest.mark.parametrize(
    ("ask", "unusual"),
    [
        (lambda x: x[0]._base is x, lambda: leaf(6)[:2]),
        (lambda x: x._is_view(), lambda: leaf(6)[:2]),
        (lambda x: x.output_nr, lambda: leaf(2, 2).unbind()[1]),
        (lambda x: x.retains_grad, retaining),
        (lambda x: x.is_shared(), lambda: (leaf(2) * 2).share_memory_()),
    ],
)
def test_how_an_input_was_made_is_guarded(ask, unusual):
    run, usual = strict(ask), leaf(2) * 2
    assert run(usual) == ask(usual)
    with pytest.raises(Unsupported, match="depends on how that was made"):
        run(unusual())


class Finishing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, tangent):
        torch.autograd.Variable._execution_engine.queue_callback(lambda: None)
        return tangent


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x, y: x.grad_fn.register_prehook(print), "autograd node"),
        (lambda x, y: (y * 2).grad_fn.next_functions[0][0].register_hook(print), "autograd node"),
        (lambda x, y: type(x.grad_fn), "autograd node"),
        (lambda x, y: x.is_set_to(y), "same memory"),
        (lambda x, y: vars(x * 2), "__dict__"),
        (lambda x, y: setattr(y, "grad_dtype", torch.float64), "grad_dtype"),
        (lambda x, y: Finishing.apply(x), "queues a callback"),
    ],
)
def test_what_a_placeholder_cannot_stand_for_is_refused(function, problem):
    with pytest.raises(Unsupported, match=problem):
        strict(function)(leaf(2) * 2, leaf(2))


@as_eager(rtol=0, atol=0)
def test_a_leaf_with_a_wider_gradient(wrap):
    run, gradients = wrap(lambda w: (w * 256).float().sum() + w.float().sum()), []
    for grad_dtype in torch.bfloat16, torch.float32:
        w = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        w.grad_dtype = grad_dtype
        run(w).backward()
        gradients.append(w.grad)
    return gradients


@as_eager
def test_new_memory_is_filled_under_deterministic_algorithms(wrap):
    torch.use_deterministic_algorithms(True)
    try:
        return wrap(lambda x: (torch.empty_like(x) + x, x.new_empty(2, dtype=torch.int32)))(torch.ones(3))
    finally:
        torch.use_deterministic_algorithms(False)


@directly
def test_whether_an_argument_is_a_tensor_that_was_stored(wrap):
    class Memo(nn.Module):
        key = value = None

        def forward(self, x):
            if x is not self.key:
                self.key, self.value = x, x + 1
            return self.value * 2

    memo, first, second = wrap(Memo()), torch.ones(1), torch.zeros(1)
    return [memo(x) for x in (first, first, second, second, first)]


@directly
def test_an_argument_keeps_its_subclass_of_parameter(wrap):
    class Doubling(nn.Parameter):
        def __mul__(self, other):
            return super().__mul__(other) * 2

    function = wrap(lambda weight: weight * 3 + isinstance(weight, Doubling))
    weights = [kind(torch.full((2,), float(n))) for n, kind in enumerate((Doubling, nn.Parameter, Doubling))]
    results = [*map(function, weights)]
    sum(results).sum().backward()
    return results, [weight.grad for weight in weights]


@as_eager
def test_a_callers_function_mode_sees_each_call_once(wrap):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return (
                result * 2 if function in (torch.cumsum, torch.ops.aten.cumsum.default, torch.Tensor.detach) else result
            )

    function, x = wrap(lambda x: torch.cumsum(x, 0)), leaf(3)
    with Doubling():
        under = function(x), function(x)
    return under, function(x)


def test_a_function_mode_that_reads_its_results_is_given_no_placeholder():
    class Checking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            seen.append(bool(result.isnan().any()))
            return result

    function, x, seen = strict(nn.Linear(2, 2), fallback=True), torch.ones(2), []
    with pytest.warns(FallbackWarning, match="value of a tensor"), Checking():
        function(x)
    assert seen == [False]


def test_make_fx_inside_is_refused():
    with pytest.raises(Unsupported, match="make_fx"):
        strict(lambda x: torch.func.linearize(torch.sin, x)[1](x))(torch.ones(3))
