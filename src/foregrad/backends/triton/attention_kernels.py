"""Attention in tiles that never store the scores. This text becomes part of each kernel's source (attention.py).

That defines the other constants, and functions of `given`, which is the kernel's arguments with its batch and
head. One for each tensor gives its matrix: an address, two sizes and two strides. Others work on a tile.

A tile is left out only if each of its weights is exactly zero, and all that those would multiply is finite.
"""

# mypy: ignore-errors
# ruff: noqa: F821
import triton
import triton.language as tl

SPAN = tl.constexpr(128)  # blocks that are judged at once
HIDDEN = tl.constexpr(-1000.0)  # tiles with lower scores wait until each row's highest is known
UNDERFLOW = tl.constexpr(105.0)  # the exponential of its negative is zero


@triton.jit
def rows_of(block):
    return tl.arange(0, BLOCK)[:, None] + block * BLOCK


@triton.jit
def columns_of(block):
    return tl.arange(0, BLOCK)[None, :] + block * BLOCK


@triton.jit
def load(matrix, rows, columns):
    address, height, width, down, across = matrix
    return tl.load(address + rows * down + columns * across, (rows < height) & (columns < width), 0)


@triton.jit
def store(matrix, rows, columns, x):
    address, height, width, down, across = matrix
    tl.store(address + rows * down + columns * across, x, (rows < height) & (columns < width))


@triton.jit
def load_block(matrix, block):
    return load(matrix, rows_of(block), tl.arange(0, WIDTH)[None, :])


@triton.jit
def store_block(matrix, block, x):
    store(matrix, rows_of(block), tl.arange(0, WIDTH)[None, :], x)


@triton.jit
def one(number):
    return tl.full([1, 1], number, tl.int32)


@triton.jit
def dot(a, b, total):
    """In the dtype of `b`."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)


@triton.jit
def norm(x):
    x = x.to(tl.float32)
    return tl.sqrt(tl.sum(x * x))


@triton.jit
def survey(block, given, IS_BACKWARD: tl.constexpr):
    """Bounds each block of queries or keys. The bound is NaN if anything that goes with the block is not finite."""
    count = of_queries(given)[1]
    if block >= count:
        at = block - count
        reach = norm(load_block(key(given), at)) + 0 * norm(load_block(value(given), at))
        store(of_keys(given), at + one(0), one(0), reach)
    else:
        reach, rows = norm(load_block(query(given), block)), rows_of(block)
        if IS_BACKWARD:
            delta = tl.sum(load_block(grad_out(given), block) * load_block(out(given), block), 1, keep_dims=True)
            level, inverse = load(statistics(given), rows, one(0)), load(statistics(given), rows, one(1))
            reach += tl.sum(0 * delta + 0 * level + 0 * inverse)
            store(deltas(given), rows, one(0), delta)
            store(of_queries(given), block + one(0), one(1), lowest_that_counts(level, rows, given))
        store(of_queries(given), block + one(0), one(0), reach)


@triton.jit
def lowest_that_counts(level, rows, given):
    lowest = tl.min(tl.where(rows < query(given)[1], level, float("inf")))
    return lowest - UNDERFLOW - 1e-6 * tl.abs(lowest)  # a huge level would absorb the first


@triton.jit
def span(block, floor, given, IS_OF_KEYS: tl.constexpr):
    """From the first block that may have a score above the floor to the last. With no floor, the survey has one."""
    count = (of_keys(given)[1] if IS_OF_KEYS else of_queries(given)[1]) + 0 * block
    start, end = count, 0 * count
    for first in range(0, count, SPAN):
        others = first + tl.arange(0, SPAN)[:, None]
        rows = block + one(0) if IS_OF_KEYS else others
        columns = others if IS_OF_KEYS else block + one(0)
        reach = load(of_queries(given), rows, one(0)) * load(of_keys(given), columns, one(0))
        top = highest_score(reach, rows // PARTS, columns // PARTS, given)
        limit = load(of_queries(given), rows, one(1)) if floor is None else floor
        counts = (others < count) & ~((top < limit) | (top == float("-inf")))
        start = tl.minimum(start, tl.min(tl.where(counts, others, count)))
        end = tl.maximum(end, tl.max(tl.where(counts, others + 1, 0)))
    return start, end


@triton.jit
def scores_of(q, k, rows, columns, given):
    """Before and after their change and their mask."""
    scores = dot(q, tl.trans(k), None) * SCALE
    return scores, tl.where(columns < key(given)[1], masked(scores, rows, columns, given), float("-inf"))


@triton.jit
def forward(block, given):
    q, rows = load_block(query(given), block), rows_of(block)
    level = tl.full([BLOCK, 1], float("-inf"), tl.float32)
    total, result = tl.zeros([BLOCK, 1], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    floor, done_from, done_to = tl.full([], HIDDEN, tl.float32), of_keys(given)[1] + 0 * block, 0 * block
    for _ in range(2):
        start, end = span(block, floor, given, True)
        start, end, gap = tl.minimum(start, done_from), tl.maximum(end, done_to), tl.maximum(done_to - done_from, 0)
        for turn in tl.range(start, end - gap, num_stages=STAGES):
            other = tl.where(turn < done_from, turn, turn + gap)
            columns = columns_of(other)
            scores = scores_of(q, load_block(key(given), other), rows, columns, given)[1]
            higher = tl.maximum(level, tl.max(scores, 1, keep_dims=True))
            base = tl.where(higher == float("-inf"), 0, higher)
            weights, shrink = tl.exp(scores - base), tl.exp(level - base)
            level, total = higher, total * shrink + tl.sum(weights, 1, keep_dims=True)
            result = dot(dropped(weights, rows, columns, given), load_block(value(given), other), result * shrink)
        floor, done_from, done_to = lowest_that_counts(level, rows, given), start, end
    inverse = tl.where(total == 0, 0.0 if IS_SAFE else float("nan"), 1 / total)
    store_block(out(given), block, result * inverse)
    store(statistics(given), rows, one(0), tl.where(level == float("-inf"), 0, level) + 0 * total)
    store(statistics(given), rows, one(1), inverse)


@triton.jit
def gradients_of(q, k, v, tangent, rows, columns, given):
    """The weights of the values, and the gradients of the softmax's input and of the scores."""
    scores, changed = scores_of(q, k, rows, columns, given)
    weights = tl.exp(changed - load(statistics(given), rows, one(0))) * load(statistics(given), rows, one(1))
    slopes = dropped(dot(tangent, tl.trans(v), None), rows, columns, given) - load(deltas(given), rows, one(0))
    slopes *= weights
    is_inside = (rows < query(given)[1]) & (columns < key(given)[1])
    weights, unchanged = dropped(weights, rows, columns, given), unmasked(scores, slopes, rows, columns, given)
    return tl.where(is_inside, weights, 0), slopes, tl.where(is_inside, unchanged, 0)


@triton.jit
def by_queries(block, given):
    q, tangent, rows = load_block(query(given), block), load_block(grad_out(given), block), rows_of(block)
    result = tl.zeros([BLOCK, WIDTH], tl.float32)
    start, end = span(block, None, given, True)
    for other in tl.range(start, end, num_stages=STAGES):
        k, v = load_block(key(given), other), load_block(value(given), other)
        _, of_softmax, slopes = gradients_of(q, k, v, tangent, rows, columns_of(other), given)
        if HAS_GRAD_SCORES:
            store(grad_scores(given), rows, columns_of(other), of_softmax)
        result = dot(slopes, k, result)
    store_block(grad_query(given), block, result * QUERY_FACTOR)


@triton.jit
def by_keys(block, given):
    k, v, columns = load_block(key(given), block), load_block(value(given), block), columns_of(block)
    of_k, of_v = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    start, end = span(block, None, given, False)
    for other in tl.range(start, end, num_stages=STAGES):
        q, tangent = load_block(query(given), other), load_block(grad_out(given), other).to(v.dtype)
        weights, _, slopes = gradients_of(q, k, v, tangent, rows_of(other), columns, given)
        of_k, of_v = dot(tl.trans(slopes), q, of_k), dot(tl.trans(weights), tangent, of_v)
    store_block(grad_key(given), block, of_k * KEY_FACTOR)
    store_block(grad_value(given), block, of_v)
