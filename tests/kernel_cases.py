"""Functions that between them need every shape of CUDA kernel. They run under emulation, and on a GPU."""

import torch
import torch.nn.functional as F
from oracle import compiled_graphs, steps, strict

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# They stay with ATen if the sizes of the image vary.
POOLING = {"aten.max_pool2d_with_indices.default", "aten.max_pool2d_with_indices_backward.default"}


def numbers(*shape, dtype=f32, view=lambda x: x):
    return lambda device: view(torch.randn(shape, device=device).to(dtype)).requires_grad_()


def indices(high, *shape, low=0, dtype=torch.int64):
    return lambda device: torch.randint(low, high, shape, dtype=dtype, device=device)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def batch_norm(x, weight, bias):
    return F.batch_norm(x + 1, None, None, weight, bias, training=True).sin()


def spread_far_from_zero(x):
    return torch.native_batch_norm(x.detach() + 300, None, None, None, None, True, 0.1, 1e-5)[2]


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def rotate_half(x, scale):
    first, second = x.chunk(2, -1)
    return x + torch.cat([-second, first], -1) * scale


def norm_of(function, *shape, dim=-1, **options):
    return function, numbers(*shape, **options), numbers(shape[dim]), numbers(shape[dim])


CASES = {
    "one element": (lambda x, y: x * y + 1, numbers(), numbers(1)),
    "packed": (lambda x, y: x * y.tanh(), numbers(1 << 16), numbers(1 << 16)),
    "packed with a tail": (lambda x: x.exp() + 1, numbers(40_003)),
    "bfloat16": (lambda x, y: F.gelu(x + y), numbers(130, 512, dtype=bf16), numbers(512, dtype=bf16)),
    "float16 and float32": (lambda x, y: (x.float() * y).half(), numbers(40_002, dtype=f16), numbers(40_002)),
    "float64": (lambda x: x.sigmoid().softmax(1), numbers(100, 402, dtype=f64)),
    "misaligned input": (lambda x: x.cos() * 2, numbers(40_001, view=lambda x: x[1:])),
    "odd rows": (lambda x, y: x * y, numbers(45, 1001), numbers(1001)),
    "odd offset": (lambda x: x[:, 1:513] * x[:, :512], numbers(80, 516)),
    "every other element": (lambda x: x.sin(), numbers(70, 1000, view=lambda x: x[:, ::2])),
    "transposed": (lambda x, y: x + y.t(), numbers(200, 260), numbers(260, 200)),
    "transposed bfloat16": (lambda x: x.t().contiguous() * 2, numbers(264, 136, dtype=bf16)),
    "three channels": (lambda x: channels_last(x).sin(), numbers(4, 3, 60, 60)),
    "five axes": (lambda x, y: x.permute(3, 0, 2, 4, 1) * y, numbers(6, 7, 8, 9, 12), numbers(8, 1, 7)),
    "booleans": (lambda x: (x > 0, (x > 3).any(1), (x > -3).all(0), x * 2), numbers(128, 400)),
    "integers": (lambda i: (i * i // 7, i.sum(1), i.amax(0), i.to(torch.int8) + 100), indices(999, 90, 400, low=-999)),
    "argmax": (lambda x: (x.argmax(1), x.argmin(0), x.argmax(), x * 2), numbers(150, 260)),
    "rows within a warp": (lambda x: x.softmax(1), numbers(4099, 12)),
    "rows of a warp": (lambda x: x.log_softmax(1), numbers(301, 128)),
    "rows of several warps": (lambda x: x.softmax(1), numbers(50, 772)),
    "odd rows in registers": (lambda x: x.softmax(1), numbers(35, 1003)),
    "rows beyond registers": (lambda x: x.softmax(1), numbers(3, 30_001)),
    "split rows": (lambda x: x.log_softmax(1), numbers(2, 70_000)),
    "columns": (lambda x: x.softmax(0), numbers(130, 300)),
    "short columns": (lambda x: x.softmax(1), numbers(100, 3, 132)),
    "split columns": (lambda x: (x.sum(0), x.amax(0)), numbers(1500, 44)),
    "split odd columns": (lambda x: x.mean(0).exp(), numbers(1100, 251)),
    "everything": (lambda x: (x.square().mean(), x.max()), numbers(333, 301)),
    "product": (lambda x: (x / 100 + 1).detach().prod(1) + x[:, 0], numbers(200, 200)),
    "rows then everything": (lambda x: x.logsumexp(1).mean(), numbers(400, 100)),
    "variance": (lambda x: x.var(1), numbers(130, 300)),
    "layer norm": norm_of(layer_norm, 5, 37, 256),
    "narrow layer norm": norm_of(layer_norm, 1001, 40),
    "wide odd layer norm": norm_of(layer_norm, 19, 4099),
    "batch norm": norm_of(batch_norm, 6, 16, 20, 20, dim=1),
    "split batch norm": norm_of(batch_norm, 9, 2, 61, 61, dim=1),
    "channels-last batch norm": norm_of(batch_norm, 5, 24, 19, 19, dim=1, view=channels_last),
    "bfloat16 batch norm": norm_of(batch_norm, 5, 32, 19, 19, dim=1, view=channels_last, dtype=bf16),
    "spread far from zero": (spread_far_from_zero, numbers(9, 2, 61, 61)),
    "group norm": norm_of(lambda x, *rest: F.group_norm(x, 4, *rest), 4, 16, 24, 24, dim=1),
    "max pool": (
        lambda x: F.max_pool2d(x + (x.round() - x).detach(), 3, 2, 1, return_indices=True),
        numbers(3, 16, 30, 31),
    ),
    "max pool with a remainder": (lambda x: F.max_pool2d(x * 2, (2, 3), ceil_mode=True), numbers(5, 7, 9, 11)),
    "overlapping max pool": (lambda x: F.max_pool2d(x.relu(), 3, 1), numbers(2, 40, 21, 22, view=channels_last)),
    "cross entropy": (lambda x, y: F.cross_entropy(x, y, ignore_index=3), numbers(40, 1001), indices(1001, 40)),
    "joined": (lambda x, y: torch.cat([x.sin(), y, x], 1), numbers(100, 400), numbers(100, 333)),
    "rotated": (rotate_half, numbers(8, 70, 64), numbers(70, 64)),
    "positions": (lambda x: x.triu(3) + torch.arange(400, device=x.device), numbers(100, 400)),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=2).sin(), numbers(50, 256), indices(50, 4, 40)),
    "embedding and norm": (lambda w, i: F.embedding(i, w).softmax(-1), numbers(50, 255), indices(50, 170)),
    "index": (lambda x, i: x[:, i] * 2, numbers(60, 90), indices(90, 20, 31, low=-90, dtype=torch.int32)),
    "index_select": (lambda x, i: x.index_select(1, i), numbers(7, 30, 200), indices(30, 33)),
    "gather": (lambda x, i: x.sin().gather(1, i) + 1, numbers(130, 50), indices(50, 130, 301)),
    "gather from a corner": (lambda x, i: x.gather(1, i), numbers(9, 50, 40), indices(50, 1, 70, 33)),
    "gather from one number": (lambda x, i: x.exp().expand(50)[i] * 2, numbers(), indices(50, 70)),
    "gather from one row": (lambda x, i: x.exp().expand(50, -1)[i] * 2, numbers(128), indices(50, 70)),
    "expanded scatter": (
        lambda x, i, y: x.scatter_add(0, i[:, None].expand(-1, 128), y * 2),
        *(numbers(20, 128), indices(20, 300), numbers(300, 128)),
    ),
    "index_add": (
        lambda x, i, y: (x * 2).index_add_(1, i, y, alpha=3).cos(),
        *(numbers(40, 9, 100), indices(9, 11), numbers(40, 11, 100)),
    ),
}

_UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh asin acos atan asinh acosh atanh erf erfc sigmoid"
)
_UNARY += " sqrt floor ceil trunc round abs neg signbit"
_BINARY = "atan2 pow fmod copysign maximum minimum div eq ne lt le gt ge"
_ON_INTEGERS = "add sub mul pow fmod floor_divide bitwise_left_shift bitwise_right_shift bitwise_xor maximum"


def _all_of(names, count):
    return lambda *operands: [getattr(torch, name)(*operands[:count]) for name in names.split()]


def _extremes(dtype, shape):
    listed = [0.0, -0.0, 0.3, -0.7, 1.0, 2.5, -3.5, 40.0, torch.inf, -torch.inf, torch.nan]
    return lambda device: torch.tensor(listed, dtype=dtype, device=device).view(shape)


def _integers(dtype, shape):
    return lambda device: torch.tensor([1, -1, 2, -2, 3, 7, -9, 31, 40, 70], dtype=dtype, device=device).view(shape)


def _casts(x, i):
    flags = (x > 0, i > 0)
    logic = flags[0] + flags[1], flags[0] * flags[1], ~flags[0], flags[0] < flags[1], flags[0].any(0), flags[1].all(1)
    return *logic, x.bool(), x.half() * 3, x.bfloat16() * 3, (i * 9).to(torch.int8), i.to(torch.uint8), 1 / (x * -0.0)


EVERY_PRIMITIVE = {
    **{f"unary {dtype}": (_all_of(_UNARY, 1), _extremes(dtype, -1)) for dtype in (f32, f64)},
    **{f"binary {t}": (_all_of(_BINARY, 2), _extremes(t, (-1, 1)), _extremes(t, (1, -1))) for t in (f32, f64)},
    **{str(t): (_all_of(_ON_INTEGERS, 2), _integers(t, (-1, 1)), _integers(t, -1)) for t in (torch.int32, torch.int64)},
    "casts and logic": (_casts, _extremes(f32, (-1, 1)), _integers(torch.int32, (1, -1))),
    "reductions": (lambda x: (x.amax(), x[:8].amin(), x[2:7].prod(), x[:8].lerp(x[1], 0.3)), _extremes(f32, -1)),
}
# Each has the most launches that its forward may take.
BATCHED = {
    "other lanes and dtypes": (
        *(1, lambda *xs: tuple(x.sin() * 2 for x in xs)),
        *(numbers(7), numbers(40_003), numbers(130, 512, dtype=bf16), numbers(9, 11, dtype=f64)),
    ),
    "one is misaligned": (1, lambda x, y: (x.exp(), y.exp()), numbers(40_000), numbers(40_001, view=lambda x: x[1:])),
    "split sums": (2, lambda *xs: tuple(x.square().sum() for x in xs), numbers(70_000), numbers(300, 301)),
    "rows": (1, lambda x, y: (x.softmax(1), y.log_softmax(1)), numbers(301, 128), numbers(50, 32)),
    "two waves": (2, lambda x, y: (x.sin()[:-1] * x.sin()[1:], y.cos()[::2] + 1), numbers(500), numbers(7, 90)),
}


def results_and_gradients(function, inputs):
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    roots = [result for result in results if result.requires_grad]
    tangents = [torch.arange(root.numel(), device=root.device).remainder(7).sub(2).view(root.shape) for root in roots]
    tangents = [tangent.to(root.dtype) for tangent, root in zip(tangents, roots, strict=True)]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [*results, *(torch.autograd.grad(roots, leaves, tangents) if roots else ())]


def check_against_eager(function, inputs, compiled):
    """Sums are taken in another order, so the bound follows eager's own error and the largest element."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    runs = ((function, inputs), (compiled, inputs), (function, wide))
    for want, got, truth in zip(*(results_and_gradients(*run) for run in runs), strict=True):
        bound = 0
        if want.is_floating_point():
            steps = 1 if want.itemsize == 2 else 16
            bound = 4 * (want - truth).abs().max() + steps * torch.finfo(want.dtype).eps * truth.abs().max()
        torch.testing.assert_close(got, want, rtol=0, atol=float(bound.detach()) if bound else 0)


def check_case(name, device, dynamic, **options):
    function, *makers = CASES[name]
    with compiled_graphs() as graphs:
        check_against_eager(function, [make(device) for make in makers], strict(function, dynamic=dynamic, **options))
    left = {step for graph in graphs for step in steps(graph)} - {"kernel"}
    assert left == (POOLING if dynamic and "pool" in name else set())
