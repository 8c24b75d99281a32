"""NumPy arrays in a direct trace: observations and noise that differ in each call, and memory that tensors share."""

import numpy as np
import pytest
import torch
from oracle import check_scenario, compiled_variants

import foregrad

X = torch.arange(3.0)
TABLE = np.array([0.5, 1.0, 2.0])

USES = {
    "legacy constructor": lambda array: torch.FloatTensor(array),
    "methods": lambda array: torch.from_numpy(array.reshape(1, -1).astype(np.float32)),
    "operators": lambda array: torch.tensor((1 - np.array(array) / 255.0) * TABLE + (array > 0)),
    "functions": lambda array: torch.as_tensor(np.clip(np.concatenate([array[:1], np.exp(array[1:])]), 0, 2)),
    "scalar": lambda array: (array - array.mean()).max() * X,
    "index": lambda array: X[np.argsort(np.tile(array, 2)) % 3],
}


@pytest.mark.parametrize("source", ["argument", "random"])
@pytest.mark.parametrize("use", USES)
def test_contents_that_keep_changing_compile_twice_at_most(use, source):
    def scenario(wrap):
        np.random.seed(0)
        function = wrap(lambda x, array: x.sum() * USES[use](np.random.randn(3) if array is None else array))
        return [function(X, np.random.randn(3) if source == "argument" else None) for _ in range(6)]

    with compiled_variants() as variants:
        check_scenario(scenario, "direct")
    assert len(variants) <= 2


def test_a_branch_on_an_array_that_varies():
    def scenario(wrap):
        function = wrap(lambda x, array: x * 2 if array > 0 else -x)
        return [function(X, np.array([value])) for value in (1, 2, -1, 3)]

    check_scenario(scenario, "direct")


DTYPES = {
    "tensor": lambda number: torch.tensor(number),
    "list": lambda number: torch.as_tensor([1 - number]),
    "operator": lambda number: torch.from_numpy(np.ones(3, np.float32) * number),
    "ufunc": lambda number: torch.from_numpy(np.add(np.ones(3, np.float32), number)),
}


@pytest.mark.parametrize("use", DTYPES)
def test_a_numpy_number_that_varies_still_decides_a_dtype(use):
    def scenario(wrap):
        state = {}
        function = wrap(lambda x: x.sum() * DTYPES[use](state["number"]))
        return [function(X) for state["number"] in np.linspace(0, 1, 3)]

    check_scenario(scenario, "direct")


def test_a_tensor_writes_to_an_array_that_was_read_before():
    def scenario(wrap):
        array = np.ones(3)
        function = wrap(lambda x: float(array.sum()) * torch.as_tensor(array).add_(x))
        return function(X), function(X), array.tolist()

    check_scenario(scenario, "direct")


def array_after_tensor(x, given):
    tensor = torch.from_numpy(array := np.zeros(3, np.float32))
    array[0] = 1
    return x + tensor


def array_after_tensor_of_view(x, given):
    tensor = torch.from_numpy((array := np.zeros(4))[1:])
    array[1] = 1
    return x + tensor


def tensor_then_array(x, given):
    torch.from_numpy(array := np.zeros(3, np.float32)).add_(x)
    return x + float(array[1])


def tensor_then_argument(x, given):
    torch.as_tensor(given).add_(x)
    return x + float(given.sum())


def tensor_then_result(x, given):
    torch.as_tensor(array := np.zeros(3)).add_(x)
    return array


def output_argument(x, given):
    return x * torch.from_numpy(np.clip(given * 2, 0, 3, given))


@pytest.mark.parametrize(
    "function",
    [
        array_after_tensor,
        array_after_tensor_of_view,
        output_argument,
        tensor_then_array,
        tensor_then_argument,
        tensor_then_result,
    ],
)
def test_writes_to_shared_memory_run_eagerly(function):
    def scenario(wrap):
        run, arrays = wrap(function), [np.full(3, value) for value in (0.0, 1.0, 2.0)]
        return [run(X, array).tolist() for array in arrays], [array.tolist() for array in arrays]

    with pytest.warns(foregrad.FallbackWarning, match="array"):
        check_scenario(scenario, "direct", fallback=True)
