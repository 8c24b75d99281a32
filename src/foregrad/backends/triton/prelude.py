"""What generated Triton kernels are written against. Each function follows its namesake in native/cuda/."""

# mypy: ignore-errors
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def matrix(x):
    return tl.where(tl.full([1, 1], 1, tl.int1), x, x)


@triton.jit
def load(place, mask):
    place, mask = tl.broadcast(place, mask)
    return tl.load(place, mask, 0)


@triton.jit
def store(place, mask, x):
    place, mask = tl.broadcast(place, mask)
    place, x = tl.broadcast(place, x)
    tl.store(place, x.to(place.dtype.element_ty), mask)


@triton.jit
def accumulate(place, mask, x):
    place, mask = tl.broadcast(place, mask)
    tl.atomic_add(place, x, mask, sem="relaxed")


@triton.jit
def add(a, b):
    return a | b if a.dtype == tl.int1 else a + b


@triton.jit
def mul(a, b):
    return a & b if a.dtype == tl.int1 else a * b


@triton.jit
def div(a, b):
    """Triton's own is approximate in float32, as is its root."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def sqrt(a):
    return tl.sqrt_rn(a) if a.dtype == tl.float32 else libdevice.sqrt(a)


@triton.jit
def neg(a):
    return a * -1


@triton.jit
def sigmoid(a):
    return div(tl.full([1, 1], 1, a.dtype), 1 + libdevice.exp(-a))


@triton.jit
def signbit(a):
    return a.to(tl.int32 if a.dtype == tl.float32 else tl.int64, bitcast=True) < 0


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def bitwise_not(a):
    return ~a


@triton.jit
def bitwise_left_shift(a, count):
    return tl.where((count >= 0) & (count < a.dtype.primitive_bitwidth), a << count, 0)


@triton.jit
def bitwise_right_shift(a, count):
    most = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((count >= 0) & (count < most), count, most)


@triton.jit
def truncdiv(a, b):
    return tl.where(b == 0, -1, tl.where(b == -1, -a, a // tl.where((b == 0) | (b == -1), 1, b)))


@triton.jit
def fmod(a, b):
    return tl.where(b == 0, -1, a % tl.where((b == 0) | (b == -1), 1, b))


@triton.jit
def pow(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = ((exponent >= 0) | (tl.abs(base) == 1)).to(base.dtype)
    exponent = tl.where(exponent < 0, exponent & 1, exponent)
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        exponent, base = exponent >> 1, base * base
    return result


@triton.jit
def philox(counter, stream, key):
    first, second, key = counter.to(tl.uint32), stream.to(tl.uint32), key.to(tl.uint32)
    for _ in tl.static_range(10):
        product = first.to(tl.uint64) * 0xD256D193
        first, second = (product >> 32).to(tl.uint32) ^ key ^ second, product.to(tl.uint32)
        key += 0x9E3779B9
    return first.to(tl.int32)


@triton.jit
def moments(count, mean, deviations, other_count, other_mean, other_deviations):
    total, step = count + other_count, other_mean - mean
    shift = step * (other_count / tl.maximum(total, 1))
    is_alone = other_count == 0
    joined = deviations + other_deviations + step * shift * count
    return total, tl.where(is_alone, mean, mean + shift), tl.where(is_alone, deviations, joined)


@triton.jit
def moments_where(count, mean, deviations, other_count, other_mean, other_deviations, mask):
    other_count = tl.where(mask, other_count, 0).to(count.dtype)
    return moments(count, mean, deviations, other_count, other_mean, other_deviations)


@triton.jit
def load_moments(place, mask):
    return load(place, mask), load(place + 1, mask), load(place + 2, mask)


@triton.jit
def store_moments(place, mask, count, mean, deviations):
    store(place, mask, count)
    store(place + 1, mask, mean)
    store(place + 2, mask, deviations)


@triton.jit
def dot(left, right, rows, columns, DEPTH: tl.constexpr):
    """One tile of a matmul. A matrix is an address, two sizes and two strides."""
    a, height, k, a_down, a_across = left
    b, _, width, b_down, b_across = right
    total = tl.full([rows.shape[0], columns.shape[1]], 0, tl.float32)
    for done in range(0, k, DEPTH):
        steps = done + tl.arange(0, DEPTH).to(rows.dtype)
        x = tl.load(a + rows * a_down + steps[None, :] * a_across, (rows < height) & (steps[None, :] < k), 0)
        y = tl.load(b + steps[:, None] * b_down + columns * b_across, (steps[:, None] < k) & (columns < width), 0)
        total = tl.dot(x, y, total)
    return total
