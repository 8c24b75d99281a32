"""What a function asks about its tensors is answered as in eager, though it is traced on placeholders."""

import torch
from oracle import as_eager, check_scenario, directly
from torch import nn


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


@directly
def test_a_module_that_is_first_met_in_inference_mode(wrap):
    teacher, x = nn.Linear(3, 3), torch.randn(3, requires_grad=True)

    def function(x):
        with torch.inference_mode():
            target = teacher(x)
        return (x * target.clone()).sum()

    return torch.autograd.grad(wrap(function)(x), x)


def test_a_branch_on_a_version_counter_behind_dynamo():
    def scenario(wrap):
        run, x = wrap(lambda x: x * 2 if x._version != 0 else x * 3), torch.ones(2)
        return run(x), run(x.add_(1))

    check_scenario(scenario, "dynamo")
