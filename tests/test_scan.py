"""Loops that stay loops: torch's scans, and recurrent layers."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, compare, compiled_graphs, compiled_variants, leaf, sampled, steps, strict
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as torch_map
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import foregrad
from foregrad.ir import prims

pytestmark = pytest.mark.slow


def loops_in(graphs):
    return [call for graph in graphs for call in graph.calls if getattr(call, "op", None) == prims.SCAN]


def flat(results):
    return [tensor for tensor in torch.utils._pytree.tree_leaves(results) if isinstance(tensor, torch.Tensor)]


def observe(function, inputs, wanted, order=1):
    torch.manual_seed(1)
    results = flat(function(*inputs))
    seen, losses = [results, [tensor.stride() for tensor in results]], results
    for left in reversed(range(order)):
        loss = sum(tensor.sin().sum() for tensor in losses if tensor is not None and tensor.requires_grad)
        seen.append(losses := torch.autograd.grad(loss, wanted, create_graph=bool(left), allow_unused=True))
    return seen


def check(plain, compiled, inputs, wanted, order=1):
    compare(*(observe(function, inputs, wanted, order) for function in (plain, compiled)), rtol=1e-3, atol=1e-4)


def scan_plainly(step, carry, sequence):
    results = []
    for element in sequence:
        carry, result = step(carry, element)
        results.append(result)
    return carry, torch.stack(results)


LAYERS = {
    "gru": lambda: nn.GRU(5, 16, 2, batch_first=True, dropout=0.3),
    "lstm": lambda: nn.LSTM(5, 16, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 6, 2, proj_size=3, bias=False),
    "tanh": lambda: nn.RNN(5, 7, bidirectional=True, batch_first=True),
    "relu": lambda: nn.RNN(5, 7, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_is_a_native_loop_at_any_length(name):
    layer = LAYERS[name]()
    compiled = strict(layer, dynamic=True)
    with compiled_variants() as variants:
        for length in 9, 4, 21:
            x = leaf(8, length, 5) if layer.batch_first else leaf(length, 8, 5)
            check(layer, compiled, [x], [x, *layer.parameters()])
    assert len(variants) == 1
    programs = variants[0].made_from[1].programs
    assert not any(program.bodies for program in programs)
    assert sum("foregrad_scan" in str([*program.parts["cpu"]["kernels"]]) for program in programs) >= 2


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_only_the_recurrent_matmul_stays_in_the_loop(name):
    layer, x = LAYERS[name](), leaf(8, 8, 5)
    with compiled_graphs() as graphs:
        check(layer, strict(layer), [x], [x, *layer.parameters()])
    assert len(loops := loops_in(graphs)) == 4
    assert all(sum(node.op == "prim.dot" for node in loop.body.nodes) == 1 for loop in loops)


def test_behind_dynamo_and_from_a_file():
    layer, x, state = LAYERS["lstm"](), leaf(6, 3, 5), (leaf(2, 3, 16), leaf(2, 3, 16))
    for entry in "dynamo", "stored":
        with torch._dynamo.config.patch(allow_rnn=True), compiled_graphs() as graphs:
            check(layer, strict(lambda *args: layer(*args), entry), [x, state], [x, *state, *layer.parameters()])
        assert loops_in(graphs)


@pytest.mark.parametrize("name", sampled(["projected", "gru"], 1))
def test_derivatives_of_higher_order(name):
    layer, x = LAYERS[name]().double(), leaf(3, 3, 5, dtype=torch.float64)
    check(layer, strict(layer), [x], [x, *layer.parameters()], order=3 if name == "gru" else 2)


@pytest.mark.parametrize("name", sampled(["lstm", "gru"], 1))
def test_packed_sequences_of_any_lengths(name):
    layer = LAYERS[name]()

    def function(x, lengths):
        packed, state = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True, padding_value=-1.0), state

    compiled = strict(function, dynamic=True)
    with compiled_variants() as variants:
        for lengths in [3, 7, 1, 5], [9, 2, 2, 4], [4, 4, 4, 4]:
            x = leaf(4, 11, 5)
            check(function, compiled, [x, torch.tensor(lengths)], [x, *layer.parameters()])
    assert len(variants) == 1
    with pytest.raises(RuntimeError, match="greater than 0"):
        compiled(x, torch.tensor([3, 0, 2, 2]))


def through_packing(layer, x, lengths):
    packed, state = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(packed, batch_first=True), state


@pytest.mark.parametrize(("settings", "lengths"), [({"memory_budget": "min"}, [2, 3, 1]), ({}, [1, 1, 1])])
def test_packed_sequences_where_there_is_no_scan(settings, lengths):
    layer, x = LAYERS["lstm"](), leaf(3, 4, 5)
    function = functools.partial(through_packing, layer)
    check(function, strict(function, **settings), [x, torch.tensor(lengths)], [x, *layer.parameters()])


@pytest.fixture
def bfloat16_lstm(monkeypatch):
    """Eager raises under autocast where oneDNN has no bfloat16, as on AVX2, so there both take ATen's own LSTM."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", torch.ops.mkldnn._is_mkldnn_bf16_supported())


@pytest.mark.parametrize("name", sampled(["lstm", "tanh", "gru"], 1))
def test_packed_sequences_under_autocast(name, bfloat16_lstm):
    layer, x = LAYERS[name](), leaf(3, 4, 5)
    compiled = strict(function := torch.autocast("cpu")(functools.partial(through_packing, layer)))
    for lengths in map(torch.tensor, ([2, 3, 1], [3, 3, 3])):
        compare(*(observe(run, [x, lengths], [x]) for run in (function, compiled)), rtol=2e-2, atol=2e-2)


def test_an_lstm_of_any_length_has_eagers_dtypes_under_autocast(bfloat16_lstm):
    compiled = strict(function := torch.autocast("cpu")(nn.LSTM(5, 6).forward), dynamic=True)
    for x in leaf(3, 4, 5), leaf(2, 4, 5):
        compare(*(observe(run, [x], [x]) for run in (function, compiled)), rtol=2e-2, atol=2e-2)


def test_a_packed_sequence_in_a_checkpoint_runs_eagerly():
    def function(x):
        return torch.utils.checkpoint.checkpoint(through_packing, layer, x, [2, 3, 1], use_reentrant=False)

    layer, x = LAYERS["relu"](), leaf(3, 4, 5)
    with pytest.warns(foregrad.FallbackWarning, match="packed sequence in a checkpoint"):
        check(function, strict(function, fallback=True), [x], [x])


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_scan_with_closures_and_a_dynamic_length(entry):
    weight, readout = leaf(6, 6), leaf(6, 2)

    def model(scan):
        def function(h, xs):
            halved = weight / 2
            return scan(lambda h, x: ((new := (h @ halved + x @ weight).tanh()), new @ readout), h, xs)

        return function

    compiled = strict(model(scan), entry, dynamic=True)
    with compiled_graphs() as graphs:
        for length in 5, 12:
            inputs = leaf(4, 6), leaf(length, 4, 6)
            check(model(scan_plainly), compiled, inputs, [*inputs, weight, readout])
    assert [sum(node.op == "prim.dot" for node in loop.body.nodes) for loop in loops_in(graphs)] == [1, 1]


BODIES = [
    lambda h, x, w: (h @ w + x).tanh(),
    lambda h, x, w: h * x.sigmoid() + w[0],
    lambda h, x, w: (x @ w).sin() + h.detach(),
    lambda h, x, w: F.layer_norm(h + x, (6,)),
    lambda h, x, w: F.dropout(h, 0.3) / 2 + x,
    lambda h, x, w: (h + x).cumsum(1) / 6,
    lambda h, x, w: torch.cat([h[:, 3:], x[:, :3]], 1),
    lambda h, x, w: h + (x * w.sum(0)).mean(0),
    lambda h, x, w: h.t().contiguous().t() - h.mean(0),
    lambda h, x, w: x.clone().mul_(h).relu_(),
    lambda h, x, w: h + x @ w,
]


@pytest.mark.parametrize("seed", sampled(range(8), 3))
def test_random_scans(seed):
    choose = random.Random(seed).choice
    first, second, third = (choose(BODIES) for _ in range(3))
    weight, batch = leaf(6, 6), choose([1, 3, 8])

    def step(state, x):
        new = first(state[0], x, weight), second(state[1], state[0], weight)
        return [part.clone() for part in new], third(new[1], x, weight).clone()

    inputs = [leaf(batch, 6), torch.randn(batch, 6)], leaf(batch, choose([2, 5]), 6).transpose(0, 1)
    wanted, order = [inputs[0][0], inputs[1], weight], choose([1, 1, 2])
    with compiled_graphs() as graphs:
        check(lambda *args: scan_plainly(step, *args), strict(lambda *args: scan(step, *args)), inputs, wanted, order)
    assert loops_in(graphs)


@pytest.mark.parametrize(("mode", "entry"), [("generic", "direct"), ("pointwise", "direct"), ("pointwise", "dynamo")])
def test_an_associative_scan_runs_in_order(mode, entry):
    def combine(decay, x, next_decay, next_x):
        return [decay * next_decay, next_decay * x + next_x]

    def generic(decay, x):
        leaves = decay.sigmoid(), x
        return associative_scan(lambda a, b: (*combine(*a, *b),), leaves, 2, combine_mode="generic")[1].contiguous()

    def pointwise(decay, x):  # torch's own function takes only a GPU's tensors
        leaves = [decay.sigmoid().movedim(2, 0), x.movedim(2, 0)]
        return torch.ops.higher_order.associative_scan(combine, leaves, ())[1].movedim(0, 2).contiguous()

    inputs = leaf(4, 40, 9, 16), leaf(4, 40, 9, 16)
    with compiled_graphs() as graphs:
        check(generic, strict(generic if mode == "generic" else pointwise, entry), inputs, inputs)
    assert [len(loop.args[3]) for loop in loops_in(graphs)] == [1, 1]


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_map_of_matmuls_needs_no_loop_for_them(entry):
    def function(xs, weight):
        return torch_map(lambda x, weight: (x @ weight).tanh(), xs, weight)

    inputs = leaf(5, 3, 4), leaf(4, 6)
    with compiled_graphs() as graphs:
        check(lambda xs, weight: (xs @ weight).tanh(), strict(function, entry), inputs, inputs)
    assert all(node.op != "prim.dot" for loop in loops_in(graphs) for node in loop.body.nodes)


@pytest.mark.parametrize("options", [{}, {"memory_budget": "min"}])
def test_a_whole_step(options):
    def train(layer, wrap):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        def step(x):
            (loss := layer(x)[0].square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [*map(wrap(step), xs)], [*layer.parameters()]

    layer, xs = LAYERS["lstm"](), torch.randn(3, 7, 8, 5)
    compare(train(copy.deepcopy(layer), lambda step: step), train(layer, lambda step: strict(step, **options)))


def test_a_layer_in_a_checkpoint_or_with_one_step_is_unrolled():
    layer, x = LAYERS["relu"](), leaf(3, 2, 5)
    for function in (
        lambda x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False),
        lambda x: layer(x[:1]),
    ):
        with compiled_graphs() as graphs:
            check(function, strict(function), [x], [x, *layer.parameters()])
        assert prims.SCAN not in {step for graph in graphs for step in steps(graph)}


def test_it_is_explained_and_checked():
    layer, x = LAYERS["relu"](), leaf(6, 2, 5)
    assert "foregrad_scan" in str(foregrad.explain(layer, x))
    foregrad.check(layer, x)
