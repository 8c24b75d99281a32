# Activation functions and their backwards.

- func: relu(Tensor self) -> Tensor
  dtypes: floating, integer
  tags: pointwise
  body: where(self < 0, 0, self)

- func: threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self <= rounded_on_gpu(threshold), value, self)

- func: threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self <= rounded_on_gpu(threshold), 0, grad_output)

- func: sigmoid_backward(Tensor grad_output, Tensor output) -> Tensor
  dtypes: floating
  tags: pointwise
  body: grad_output * (1 - output) * output

- func: tanh_backward(Tensor grad_output, Tensor output) -> Tensor
  dtypes: floating
  tags: pointwise
  body: grad_output * (1 - output * output)

- func: silu(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self * sigmoid(self)

- func: silu_backward(Tensor grad_output, Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    gate = sigmoid(self)
    grad_output * gate * (1 + self * (1 - gate))

- func: gelu(Tensor self, *, str approximate='none') -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    inner = 0.7978845608028654 * (self + 0.044715 * (self * self * self))
    0.5 * self * (1 + (tanh(inner) if approximate == "tanh" else erf(self * 0.7071067811865476)))

- func: gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    square = self * self
    curve = tanh(0.7978845608028654 * (self + 0.044715 * (square * self)))
    rough = 0.5 * (1 + curve) + 0.5 * self * (1 - curve * curve) * (0.7978845608028654 * (1 + 0.134145 * square))
    exact = 0.5 * (1 + erf(self * 0.7071067811865476)) + self * (0.3989422804014327 * exp(-0.5 * square))
    grad_output * (rough if approximate == "tanh" else exact)

- func: leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self > 0, self, self * negative_slope)

- func: leaky_relu_backward(Tensor grad_output, Tensor self, Scalar negative_slope, bool self_is_result) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self > 0, grad_output, grad_output * negative_slope)

- func: elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self < 0, expm1(self * input_scale) * (alpha * scale), self * scale)

- func: elu_backward(Tensor grad_output, Scalar alpha, Scalar scale, Scalar input_scale, bool is_result, Tensor self_or_result) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    slope = self_or_result + alpha * scale if is_result else alpha * scale * exp(self_or_result * input_scale)
    where(self_or_result <= 0, grad_output * input_scale * slope, grad_output * scale)

- func: softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self * beta > threshold, self, log1p(exp(self * beta)) / beta)

- func: softplus_backward(Tensor grad_output, Tensor self, Scalar beta, Scalar threshold) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    growth = exp(self * beta)
    where(self * beta > threshold, grad_output, grad_output * growth / (growth + 1))

- func: mish(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self * tanh(log1p(exp(self)))

- func: mish_backward(Tensor grad_output, Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: |
    curve = tanh(log1p(exp(self)))
    grad_output * (curve + self * sigmoid(self) * (1 - curve * curve))

- func: hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor
  dtypes: floating
  tags: pointwise
  body: clamp(self, min_val, max_val)

- func: hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, Scalar max_val) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where((self <= min_val) | (self >= max_val), 0, grad_output)

- func: hardsigmoid(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: clamp(self + 3, 0, 6) / 6

- func: hardsigmoid_backward(Tensor grad_output, Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where((self > -3) & (self < 3), grad_output * (1 / 6), 0)

- func: hardswish(Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: self * clamp(self + 3, 0, 6) / 6

- func: hardswish_backward(Tensor grad_output, Tensor self) -> Tensor
  dtypes: floating
  tags: pointwise
  body: where(self <= -3, 0, where(self >= 3, grad_output, grad_output * (self / 3 + 0.5)))
