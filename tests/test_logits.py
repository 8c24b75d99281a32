"""Losses whose logits exist only in tiles, and the rows that they skip."""

import functools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, compiled_graphs, leaf, sampled, steps, strict
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad.backends import program
from foregrad.backends.cpu import reuse
from foregrad.ir import prims
from foregrad.ir.sizes import evaluate
from foregrad.passes.logits import region, tiling

pytestmark = pytest.mark.slow

BATCH, LENGTH, WIDTH, CLASSES = 4, 13, 16, 203


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(region, "MIN_BYTES", 1 << 12)
    monkeypatch.setattr(tiling, "TILE_BYTES", 1 << 12)
    monkeypatch.setattr(tiling, "MIN_ROWS", 7)
    monkeypatch.setattr(reuse, "MIN_BYTES", 1 << 12)


@pytest.fixture
def tiles():
    """The height of each tile that runs."""
    heights, map_rows = [], program._SCOPE["map_rows"]

    def spy(body, *args):
        return map_rows(lambda inputs, sizes: heights.append(len(inputs[0])) or body(inputs, sizes), *args)

    with mock.patch.dict(program._SCOPE, map_rows=spy):
        yield heights


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def token_log_probabilities(logits, labels):
    chosen = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0)).squeeze(2)
    return chosen * (labels[:, 1:] >= 0)


def dpo(logits, labels):
    preferred, rejected = token_log_probabilities(logits, labels).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (preferred - rejected)).mean()


def z_loss(logits, labels):
    return plain(logits, labels, reduction="sum") + 0.01 * (logits.logsumexp(-1).square() * (labels >= 0)).sum()


def with_accuracy(logits, labels):
    return plain(logits, labels) + (logits.argmax(-1) == labels).float().mean()


LOSSES = {
    "plain": plain,
    "shifted": lambda logits, labels: plain(logits[:, :-1], labels[:, 1:]),
    "transposed": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "widened": lambda logits, labels: plain(logits.float(), labels, reduction="sum") / (labels >= 0).sum(),
    "smoothed": lambda logits, labels: plain(logits, labels, label_smoothing=0.1),
    "weighted": lambda logits, labels: plain(logits, labels, weight=torch.linspace(1, 2, CLASSES)),
    "capped": lambda logits, labels: plain((logits / 3).tanh() * 3, labels),
    "masked": lambda logits, labels: -token_log_probabilities(logits, labels).sum() / (labels >= 0).sum(),
    "each row": lambda logits, labels: plain(logits, labels, reduction="none"),
    "z-loss": z_loss,
    "dpo": dpo,
    "accuracy": with_accuracy,
}
RECOMPUTED, NEEDING_ALL_ROWS = {"each row", "dpo"}, {"accuracy"}


def head(loss):
    return lambda x, weight, bias, labels: loss(F.linear(x.sin(), weight, bias), labels)


def inputs_for(ignored=0.6, length=LENGTH, is_frozen=False):
    labels = torch.randint(CLASSES, (BATCH, length)).masked_fill(torch.rand(BATCH, length) < ignored, -100)
    weight, bias = (leaf(*shape).requires_grad_(not is_frozen) for shape in ((CLASSES, WIDTH), (CLASSES,)))
    return leaf(BATCH, length, WIDTH), weight, bias, labels


def observe(function, inputs, scale=1.5):
    loss, wanted = function(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    return loss, torch.autograd.grad(loss, wanted, torch.full_like(loss, scale))


def check(function, inputs, compiled, scale=1.5):
    compare(observe(function, inputs, scale), observe(compiled, inputs, scale), rtol=1e-4, atol=1e-4)


def assert_never_whole(graphs):
    outer = [graph for graph in graphs if any(getattr(call, "op", "") == prims.MAP_ROWS for call in graph.calls)]
    sizes = [evaluate(buffer.type.numel) for graph in graphs for call in graph.calls for buffer in graph.buffers(call)]
    assert outer and max(sizes) <= CLASSES * WIDTH


@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_never_whole_and_ignored_rows_never_computed(name, tiles):
    check_tiles(name, False, tiles)


@pytest.mark.parametrize("name", sampled(LOSSES, 3))
def test_with_sizes_that_vary(name, tiles):
    check_tiles(name, True, tiles)


@pytest.mark.parametrize("ignored", [0.5, 1])
def test_one_tile_takes_no_totals(ignored, tiles, monkeypatch):
    monkeypatch.setattr(tiling, "MIN_ROWS", 1000)
    function = head(lambda logits, labels: plain(logits, labels, reduction="sum"))
    check(function, inputs_for(ignored), strict(function))
    assert len(tiles) == (ignored < 1)


def check_tiles(name, dynamic, tiles):
    function = head(LOSSES[name])
    with compiled_graphs() as graphs:
        check(function, inputs := inputs_for(), compiled := strict(function, dynamic=dynamic))
    assert_never_whole(graphs)
    labelled = int((inputs[-1] >= 0).sum())
    assert name in NEEDING_ALL_ROWS or 0 < sum(tiles) <= labelled * (1 + (name in RECOMPUTED))
    for ignored in 0, 0.97, 1:
        check(function, inputs_for(ignored, LENGTH + dynamic), compiled)


@pytest.mark.parametrize("entry", ["dynamo", "stored"])
def test_a_frozen_head_through_other_entries(entry):
    with compiled_graphs() as graphs:
        check(function := head(plain), inputs_for(is_frozen=True), strict(function, entry))
    assert_never_whole(graphs)


@pytest.mark.parametrize("is_given", [False, True])
def test_distillation(is_given):
    def function(x, weight, teacher, teachers_weight):
        target = teacher if is_given else teacher @ teachers_weight
        return F.kl_div((x @ weight / 2).log_softmax(1), (target / 2).softmax(1), reduction="batchmean")

    inputs = leaf(52, WIDTH), leaf(WIDTH, CLASSES), torch.randn(52, CLASSES if is_given else 9), torch.randn(9, CLASSES)
    with compiled_graphs() as graphs:
        check(function, inputs, strict(function))
    assert prims.MAP_ROWS in steps(graphs[0])
    stored = (value for graph in graphs for call in graph.calls for value in getattr(call, "stored", ()))
    whole = [value for value in stored if isinstance(value.type.numel, int) and value.type.numel > CLASSES * WIDTH]
    assert len(whole) == is_given  # a copy, since the caller may overwrite that


@pytest.mark.parametrize("name", ["plain", "shifted", "masked", "z-loss", "dpo"])
def test_what_is_not_finite_spreads_as_in_eager(name):
    def function(x, weight, bias, labels):
        return LOSSES[name](F.linear(x, weight, bias), labels)

    compiled, choose = strict(function), random.Random(name).choice
    for _ in range(12):
        inputs = inputs_for(choose([0.5, 0.9, 1]))
        poisoned = choose(inputs[:3]).detach().view(-1)
        poisoned[choose(range(len(poisoned)))] = choose([torch.nan, torch.inf, -torch.inf, 3e38])
        want, got = (observe(run, inputs) for run in (function, compiled))
        compare(*([result.isnan() for result in (loss, *gradients)] for loss, gradients in (want, got)))
    for scale in torch.inf, torch.nan, 0:
        check(function, inputs_for(), compiled, scale)


def test_a_constant_nan_spreads_to_ignored_rows(tiles):
    def loss(logits, labels):
        return torch.where(logits < 9, logits, torch.nan).sum(-1) * (labels >= 0)

    with torch.no_grad():
        compare(head(loss)(*(inputs := inputs_for())), strict(head(loss))(*inputs), rtol=1e-4, atol=1e-4)
    assert tiles


def test_other_backwards_compute_the_logits_again():
    def scenario(function):
        torch.manual_seed(0)
        x, weight, *_ = inputs = inputs_for()
        loss = function(*inputs)
        twice = [torch.autograd.grad(loss, inputs[:3], retain_graph=True) for _ in range(2)]
        alone = torch.autograd.grad(loss, weight, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return twice, alone, torch.autograd.grad(slope.square().sum(), inputs[:3])

    compare(scenario(head(plain)), scenario(strict(head(plain))))


def test_a_hook_that_is_not_linear():
    def loss(logits, labels):
        logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return plain(logits, labels)

    check(head(loss), inputs_for(), strict(head(loss)), scale=7)


def test_a_bad_label_raises_though_its_row_is_skipped():
    *inputs, labels = inputs_for()
    labels[0, 3] = -5
    with pytest.raises(IndexError):
        strict(head(plain))(*inputs, labels)


def with_logits(loss):
    return head(lambda logits, labels: (loss(logits, labels), logits))


def capped_first(x, weight, bias, labels):
    logits = (F.linear(x, weight) / 3).tanh() * 3
    return plain(logits, labels), logits


def viewed_later(x, weight, bias, labels):
    logits = F.linear(x.flatten(0, 1), weight, bias)
    return F.cross_entropy(logits, labels.flatten()), logits.view(*labels.shape, -1)


TAKEN = {name: with_logits(LOSSES[name]) for name in ("plain", "shifted", "smoothed", "z-loss", "dpo")}
TAKEN |= {"capped": capped_first, "viewed": viewed_later}


def whole_buffers(graphs):
    made = (
        value for graph in graphs for call in graph.calls for value in getattr(call, "stored", None) or call.results
    )
    return [value for value in made if evaluate(value.type.numel) > CLASSES * WIDTH]


def trained(function, use=lambda loss, logits, inputs: loss.backward(), calls=3):
    torch.manual_seed(0)
    found = []
    for _ in range(calls):
        loss, logits = function(*(inputs := inputs_for()))
        found.append((loss.detach(), logits.detach().clone(), use(loss, logits, inputs), [x.grad for x in inputs]))
    return found


@pytest.mark.parametrize(
    ("name", "entry", "dynamic"),
    [*((name, "direct", False) for name in TAKEN), ("shifted", "dynamo", False), ("shifted", "direct", True)],
)
def test_logits_that_the_caller_takes_are_stored_once(name, entry, dynamic):
    with compiled_graphs() as graphs:
        compare(trained(TAKEN[name]), trained(strict(TAKEN[name], entry, dynamic=dynamic)), rtol=1e-4, atol=1e-4)
    assert len(whole_buffers(graphs)) == 1


def overwrites(loss, logits, inputs):
    logits.data.zero_()
    logits.detach().add_(1)
    (loss * 3).backward()


def asks_for_parameters(loss, logits, inputs):
    return torch.autograd.grad(loss, inputs[:3])


def goes_back_twice(loss, logits, inputs):
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("use", [overwrites, goes_back_twice])
def test_their_gradient_is_not_computed_unless_it_is_read(use):
    with compiled_graphs() as graphs:
        compare(trained(TAKEN["plain"], use), trained(strict(TAKEN["plain"]), use), rtol=1e-4, atol=1e-4)
    assert len(whole_buffers(graphs)) == 1


def retains(loss, logits, inputs):
    logits.retain_grad()
    loss.backward()
    assert type(logits.grad) is torch.Tensor
    return logits.grad


def keeps_in_a_hook(loss, logits, inputs):
    logits.register_hook((kept := []).append)
    loss.backward()
    inputs[1].detach().zero_()
    assert type(kept[0]) is torch.Tensor
    return torch.from_numpy(kept[0].numpy())


def changes_in_a_hook(loss, logits, inputs):
    logits.register_hook(lambda gradient: gradient.clamp_(-0.01, 0.01) is None or None)
    loss.backward()


def second_derivative(loss, logits, inputs):
    (loss + torch.autograd.grad(loss, inputs[0], create_graph=True)[0].square().sum()).backward()


def twice(loss, logits, inputs):
    loss.backward()
    for root in loss, logits.sum():
        with pytest.raises(RuntimeError, match="second time"):
            root.backward()


USES = [asks_for_parameters, retains, keeps_in_a_hook, changes_in_a_hook, second_derivative, twice]
USES += [
    lambda loss, logits, inputs: (loss + logits.square().mean()).backward(),
    lambda loss, logits, inputs: logits.square().mean().backward(),
    lambda loss, logits, inputs: torch.autograd.grad(loss, logits),
    lambda loss, logits, inputs: torch.autograd.grad(loss, inputs[1]),
    lambda loss, logits, inputs: [*map(torch.nn.Parameter, torch.autograd.grad(loss, [logits, *inputs[:3]]))],
    lambda loss, logits, inputs: torch.autograd.grad(loss, inputs[:3], torch.tensor([1.0, 2]), is_grads_batched=True),
    lambda loss, logits, inputs: (loss * torch.inf).backward(),
]


@pytest.mark.parametrize("use", USES, ids=range(len(USES)))
def test_any_other_use_of_returned_logits(use):
    compare(trained(TAKEN["plain"], use), trained(strict(TAKEN["plain"]), use), rtol=1e-4, atol=1e-4)


def test_a_second_loss_on_a_view_of_the_logits():
    def use(loss, logits, inputs):
        (loss + logits.square().mean()).backward()

    compare(trained(viewed_later, use), trained(strict(viewed_later), use), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_around_a_function_that_returns_logits():
    def use(loss, logits, inputs):
        (loss + logits.square().mean()).backward()

    runs = (functools.partial(checkpoint, run, use_reentrant=False) for run in (TAKEN["plain"], strict(TAKEN["plain"])))
    compare(*(trained(run, use) for run in runs), rtol=1e-4, atol=1e-4)


def test_a_forward_stops_computing_gradients_that_were_not_used(tiles):
    trained(compiled := strict(TAKEN["plain"]), retains, calls=1)
    assert 0 < (rows := sum(tiles)) < BATCH * LENGTH
    trained(compiled, retains)
    assert sum(tiles) == rows


def test_a_whole_step_that_returns_its_logits():
    def step(*inputs):
        loss, logits = TAKEN["shifted"](*inputs)
        loss.backward()
        return loss.detach(), logits.detach()

    with compiled_graphs() as graphs:
        compare(*(trained(run, lambda *_: None) for run in (step, strict(step))), rtol=1e-4, atol=1e-4)
    assert len(whole_buffers(graphs)) == 1


def test_returned_logits_are_saved_and_explained(tmp_path):
    want = trained(compiled := strict(TAKEN["plain"]))
    foregrad.save(compiled, tmp_path / "head.fg")
    compare(want, trained(foregrad.load(tmp_path / "head.fg")), rtol=1e-4, atol=1e-4)
    assert "map_rows" in str(foregrad.explain(TAKEN["plain"], *inputs_for()))
    foregrad.check(TAKEN["plain"], *inputs_for())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(dtype):
    def function(*inputs):
        with torch.autocast("cpu", dtype):
            return head(plain)(*inputs)

    inputs = inputs_for()
    with compiled_graphs() as graphs:
        compare(observe(function, inputs), observe(strict(function), inputs), rtol=2e-2, atol=1e-2)
    assert_never_whole(graphs)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_whole_step_and_inference(budget, tiles):
    def scenario(wrap):
        torch.manual_seed(0)
        *parameters, labels = inputs_for()
        optimizer = torch.optim.SGD(parameters, 0.1)

        def step(labels):
            (loss := head(plain)(*parameters, labels)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        losses = [*map(wrap(step), [labels] * 3)]
        with torch.no_grad():
            return losses, parameters, wrap(head(plain))(*parameters, labels), int((labels >= 0).sum())

    with compiled_graphs() as graphs:
        got = scenario(lambda function: strict(function, memory_budget=budget))
    compare(scenario(lambda function: function), got)
    assert_never_whole(graphs)
    assert sum(tiles) == 4 * got[-1]


def test_it_is_explained_and_checked():
    assert "map_rows" in str(foregrad.explain(head(plain), *inputs_for()))
    foregrad.check(head(plain), *inputs_for())
