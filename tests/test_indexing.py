"""Gathers and scatters of whole rows, fused on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager, check_case, indices, numbers
from oracle import check_scenario, compiled_graphs, leaf, steps, strict


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "name", ["embedding", "embedding and norm", "index_select", "gather from one row", "expanded scatter", "index_add"]
)
def test_rows_are_fused(name, dynamic):
    check_case(name, "cpu", dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_neighbours_in_a_batch_are_fused(dynamic):
    def neighbours(x, near):
        return x[:, torch.arange(x.shape[1])[:, None, None], near].sin()

    compiled = strict(neighbours, dynamic=dynamic)
    with compiled_graphs() as graphs:
        for points in 7, 11:
            near = torch.randint(-points, points, (3, points, 4), dtype=torch.int32)
            check_against_eager(neighbours, [leaf(2, 3, points, 20), near], compiled)
    assert graphs and not [op for graph in graphs for op in steps(graph) if "index" in op]


def messages(x, sources, targets):
    return torch.zeros_like(x).index_add(0, targets, (x[sources] - x[targets]).tanh())


def tied(weight, ids):
    return F.embedding(ids, weight).sin() @ weight.T


def sorted_by_sum(x, y):
    return x.index_add(0, (y.sum(1) > 0).long(), y)


CASES = {
    "messages": (messages, numbers(90, 40), indices(90, 3000, low=-90), indices(90, 3000)),
    "tied weights": (tied, numbers(70, 48), indices(70, 300, dtype=torch.int32)),
    "index from the same row": (sorted_by_sum, numbers(2, 33), numbers(2000, 33)),
    "bag": (lambda w, i: F.embedding(i, w).sum(1), numbers(30, 2), indices(30, 50, 70)),
    "transposed": (lambda x, i: x[:, i].cos(), numbers(30, 20, view=torch.t), indices(30, 50)),
    "doubles": (lambda x, i: x[i].softmax(1), numbers(30, 21, dtype=torch.float64), indices(30, 50)),
    "halves": (lambda x, i: x[i] * 2, numbers(30, 21, dtype=torch.bfloat16), indices(30, 50)),
    "single elements": (lambda x, i: x.gather(1, i), numbers(30, 21), indices(21, 30, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_against_eager(name):
    function, *makers = CASES[name]
    with compiled_graphs() as graphs:
        check_against_eager(function, [make("cpu") for make in makers], strict(function))
    assert graphs


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(
    ("mode", "padding", "weighted"), [("sum", None, False), ("sum", 3, True), ("mean", None, False), ("mean", 3, False)]
)
def test_the_gradient_of_embedding_bags_is_fused(mode, padding, weighted, closed, dynamic):
    def bags(table, ids, offsets, weights=None):
        options = {"per_sample_weights": weights, "include_last_offset": closed}
        return F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=padding, **options).sin()

    compiled = strict(bags, dynamic=dynamic)
    for starts, length in ([0, 0, 1, 5, 5, 30, 41], 41), ([0, 7, 9, 50], 66):
        ids = torch.randint(9, (length,), dtype=torch.int32 if closed else torch.int64).index_fill(
            0, torch.tensor(0), 3
        )
        inputs = [leaf(9, 20), ids, torch.tensor(starts + [length] * closed, dtype=ids.dtype)] + [
            leaf(length)
        ] * weighted
        with compiled_graphs() as graphs:
            check_against_eager(bags, inputs, compiled)
        assert graphs or (dynamic and length == 66)
        assert not any("aten._embedding_bag_backward.default" in steps(graph) for graph in graphs)


@pytest.mark.parametrize("tangent", [torch.ones(()).expand(3, 20), torch.arange(60.0).view(20, 3).T])
def test_embedding_bags_take_a_gradient_in_any_layout(tangent):
    def bags(table):
        return F.embedding_bag(torch.arange(6).view(3, 2) // 3, table, mode="sum")

    table = leaf(4, 20)
    assert torch.equal(*(torch.autograd.grad(run(table), table, tangent)[0] for run in (bags, strict(bags))))


def test_indices_beyond_the_closing_offset_of_embedding_bags():
    def bags(table, mode="mean"):
        return F.embedding_bag(torch.arange(5), table, torch.tensor([0, 1, 3]), mode=mode, include_last_offset=True)

    check_against_eager(bags, [leaf(6, 20)], strict(bags))
    with pytest.raises(IndexError):
        strict(bags)(leaf(6, 20), "sum").sum().backward()


def test_sums_are_eagers_to_the_bit_on_any_number_of_threads():
    x, index, addends = torch.randn(7, 100), torch.randint(7, (5000,)), torch.randn(5000, 100)
    compiled, threads = strict(lambda x, index, addends: x.index_add(0, index, addends)), torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert torch.equal(compiled(x, index, addends), x.index_add(0, index, addends))
    finally:
        torch.set_num_threads(threads)


OUT_OF_RANGE = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "the second of two indices": lambda x, i: x.repeat(3, 1, 1)[torch.ones_like(i), i],
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select of the second dimension": lambda x, i: x.view(2, 2, 8).index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(-1, 8)),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None].expand(-1, 8), x),
    "index_put": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises_what_eager_raises(name):
    function, x = OUT_OF_RANGE[name], torch.randn(4, 8)
    with compiled_graphs() as graphs:
        compiled = strict(function)
        compiled(x, torch.tensor([0, 1]))
    assert set(steps(graphs[0])) == {"kernel"}
    for bad in (4, -5, 2**32, -(2**62)):
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(x, torch.tensor([1, bad]))
        with pytest.raises(expected.type):
            compiled(x, torch.tensor([1, bad]))


@pytest.mark.cpu_only
def test_a_gradient_is_scattered_straight_into_its_zeros():
    def scenario(wrap):
        x = leaf(6, 9)
        return torch.autograd.grad(wrap(lambda x: x.topk(3).values.sin())(x).sum(), x)

    assert "aten.scatter_.src" in steps(check_scenario(scenario, "direct")[-1])
