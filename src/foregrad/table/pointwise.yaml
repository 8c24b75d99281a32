# Arithmetic, comparison and the elementary functions.
#
# The format is that of docs/operators.md. A body may call the primitives of ir/prims.py, any entry above it, and the
# intrinsics in loader.py. Dtypes that `dtypes` leaves out stay with ATen. The tag `pointwise` computes in the result's
# dtype. With `unrounded_scalar` a scalar `other` is not first rounded to 16 bits, and `unrounded_on_gpu` says so for
# GPUs alone. Types narrower than 32 bits are computed in 32 and rounded after each operator, as in eager.

- func: add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise, unrounded_on_gpu
  body: self + rounded_on_cpu(alpha) * other

- func: add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise, unrounded_on_gpu
  body: self + rounded_on_cpu(alpha) * other

- func: sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise, unrounded_on_gpu
  body: self - rounded_on_cpu(alpha) * other

- func: sub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise, unrounded_on_gpu
  body: self - rounded_on_cpu(alpha) * other

- func: rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise, unrounded_on_gpu
  body: other - rounded_on_cpu(alpha) * self

- func: rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise, unrounded_on_gpu
  body: other - rounded_on_cpu(alpha) * self

- func: mul.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise, unrounded_scalar
  body: self * other

- func: mul.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise, unrounded_scalar
  body: self * other

# On a GPU, ATen multiplies by the reciprocal of a number.
- func: div.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: floating
  tags: pointwise, unrounded_scalar
  body: self * (1 / other) if is_number_for_gpu(other) else self / other

- func: div.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: floating
  tags: pointwise, unrounded_scalar
  body: self * (1 / other) if is_number_for_gpu(other) else self / other

- func: neg(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: -self

- func: abs(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: abs(self)

- func: reciprocal(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: 1 / self

- func: sqrt(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: sqrt(self)

- func: rsqrt(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: 1 / sqrt(self)

- func: addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: self + value * tensor1 * tensor2

- func: addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self + value * tensor1 / tensor2

- func: isnan(Tensor self) -> Tensor
  tags: pointwise
  body: self != self

- func: sign(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where(self > 0, 1, where(self < 0, -1, 0))

- func: sgn(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where(self > 0, 1, where(self < 0, -1, 0))

- func: signbit(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: signbit(self)

- func: copysign.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: floating
  tags: pointwise
  body: copysign(self, other)

- func: copysign.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: floating
  tags: pointwise
  body: copysign(self, other)

- func: floor(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: floor(self) if is_floating_point(self) else self

- func: ceil(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: ceil(self) if is_floating_point(self) else self

- func: trunc(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: trunc(self) if is_floating_point(self) else self

- func: round(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: round(self) if is_floating_point(self) else self

- func: frac(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self - trunc(self)

- func: lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    gap = end - self
    where(abs(weight) < 0.5, fma(weight, gap, self), fma(weight - 1, gap, end))

- func: lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    gap = end - self
    where(abs(weight) < 0.5, fma(weight, gap, self), fma(weight - 1, gap, end))

- func: fmod.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: fmod(self, other if is_floating_point(self) else check(other, other != 0, "zero_division"))

- func: fmod.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: fmod(self, other if is_floating_point(self) else check(other, other != 0, "zero_division"))

- func: remainder.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: |
    left = fmod(self, other if is_floating_point(self) else check(other, other != 0, "zero_division"))
    where((left != 0) & ((left < 0) != (other < 0)), left + other, left)

- func: remainder.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: |
    left = fmod(self, other if is_floating_point(self) else check(other, other != 0, "zero_division"))
    where((left != 0) & ((left < 0) != (other < 0)), left + other, left)

- func: remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: |
    left = fmod(self, other if is_floating_point(self) else check(other, other != 0, "zero_division"))
    where((left != 0) & ((left < 0) != (other < 0)), left + other, left)

# Floats stay with ATen, which rounds low-precision intermediates and corrects quotients that are nearly whole.
- func: floor_divide(Tensor self, Tensor other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: |
    quotient = truncdiv(self, check(other, other != 0, "zero_division"))
    where((quotient * other != self) & ((self < 0) != (other < 0)), quotient - 1, quotient)

- func: floor_divide.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: |
    quotient = truncdiv(self, check(other, other != 0, "zero_division"))
    where((quotient * other != self) & ((self < 0) != (other < 0)), quotient - 1, quotient)

- func: div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor
  dtypes: integer
  tags: pointwise
  body: floor_divide(self, other) if rounding_mode == "floor" else truncdiv(self, check(other, other != 0, "zero_division"))

- func: div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor
  dtypes: integer
  tags: pointwise
  body: floor_divide(self, other) if rounding_mode == "floor" else truncdiv(self, check(other, other != 0, "zero_division"))

- func: pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: pow(self, exponent)

- func: pow.Scalar(Scalar self, Tensor exponent) -> Tensor
  dtypes: floating
  tags: pointwise
  body: pow(self, exponent)

# ATen multiplies or takes a root for these exponents, which differs from pow at infinities and signed zeros.
- func: pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: |
    (1 if exponent == 0 else self if exponent == 1 else self * self if exponent == 2
     else self * self * self if exponent == 3
     else pow(self, rounded(exponent)) if is_float16(self) and (exponent == 0.5 or exponent == -0.5)
     else sqrt(self) if exponent == 0.5 else rsqrt(self) if exponent == -0.5
     else 1 / self if exponent == -1 else 1 / (self * self) if exponent == -2 else pow(self, rounded(exponent)))

- func: exp(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: exp(self)

- func: exp2(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: exp2(self)

- func: expm1(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: expm1(self)

- func: log(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: log(self)

- func: log2(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: log2(self)

- func: log10(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: log10(self)

- func: log1p(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: log1p(self)

- func: sin(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: sin(self)

- func: cos(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: cos(self)

- func: tan(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: tan(self)

- func: sinh(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: sinh(self)

- func: cosh(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: cosh(self)

- func: tanh(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: tanh(self)

- func: asin(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: asin(self)

- func: acos(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: acos(self)

- func: atan(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: atan(self)

- func: asinh(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: asinh(self)

- func: acosh(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: acosh(self)

- func: atanh(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: atanh(self)

- func: erf(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: erf(self)

- func: erfc(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: erfc(self)

- func: sigmoid(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: sigmoid(self)

- func: atan2(Tensor self, Tensor other) -> Tensor
  dtypes: floating
  tags: pointwise
  body: atan2(self, other)

- func: xlogy.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(isnan(other), nan, where(self == 0, 0, self * log(other)))

- func: logaddexp(Tensor self, Tensor other) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    both_infinite = (self == other) & (abs(self) == inf)
    where(both_infinite, self, maximum(self, other) + log1p(exp(-abs(self - other))))

- func: maximum(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: maximum(self, other)

- func: minimum(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: minimum(self, other)

- func: clamp_min(Tensor self, Scalar min) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where((self < min) | isnan(min), min, self)

- func: clamp_min.Tensor(Tensor self, Tensor min) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where((self < min) | isnan(min), min, self)

- func: clamp_max(Tensor self, Scalar max) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where((self > max) | isnan(max), max, self)

- func: clamp_max.Tensor(Tensor self, Tensor max) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where((self > max) | isnan(max), max, self)

- func: clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: |
    raised = self if min is None else clamp_min(self, min)
    raised if max is None else clamp_max(raised, max)

- func: clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: |
    raised = self if min is None else clamp_min(self, min)
    raised if max is None else clamp_max(raised, max)

- func: where.self(Tensor condition, Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: where(condition, self, other)

- func: masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor
  tags: pointwise
  body: where(mask, value, self)

- func: eq.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: self == other

- func: eq.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  body: self == other

- func: ne.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: self != other

- func: ne.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  body: self != other

- func: lt.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: self < other

- func: lt.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  body: self < other

- func: le.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: self <= other

- func: le.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  body: self <= other

- func: gt.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: self > other

- func: gt.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  body: self > other

- func: ge.Tensor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: self >= other

- func: ge.Scalar(Tensor self, Scalar other) -> Tensor
  tags: pointwise
  body: self >= other

- func: isinf(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: abs(self) == inf

- func: isposinf(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self == inf

- func: isneginf(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self == -inf

- func: logical_not(Tensor self) -> Tensor
  tags: pointwise
  body: self == 0

- func: logical_and(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: (self != 0) & (other != 0)

- func: logical_or(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: (self != 0) | (other != 0)

- func: logical_xor(Tensor self, Tensor other) -> Tensor
  tags: pointwise
  body: (self != 0) ^ (other != 0)

- func: bitwise_not(Tensor self) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: bitwise_not(self)

- func: bitwise_and.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: self & other

- func: bitwise_and.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: self & other

- func: bitwise_or.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: self | other

- func: bitwise_or.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: self | other

- func: bitwise_xor.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: self ^ other

- func: bitwise_xor.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer, bool
  tags: pointwise
  body: self ^ other

- func: bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_left_shift(self, other)

- func: bitwise_left_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_left_shift(self, other)

- func: bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_right_shift(self, other)

- func: bitwise_right_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_right_shift(self, other)

- func: __lshift__.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_left_shift(self, other)

- func: __lshift__.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_left_shift(self, other)

- func: __rshift__.Tensor(Tensor self, Tensor other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_right_shift(self, other)

- func: __rshift__.Scalar(Tensor self, Scalar other) -> Tensor
  dtypes: integer
  tags: pointwise
  body: bitwise_right_shift(self, other)
