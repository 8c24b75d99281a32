# Reductions, softmax, and the losses that need no indexing.

- func: sum(Tensor self, *, ScalarType? dtype=None) -> Tensor
  dtypes: floating, integer
  body: sum(self, None)

- func: sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
  dtypes: floating, integer
  body: sum(self, dim)

- func: prod(Tensor self, *, ScalarType? dtype=None) -> Tensor
  dtypes: floating, integer
  body: prod(self, None)

- func: prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
  dtypes: floating, integer
  body: prod(self, dim)

- func: mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
  dtypes: floating
  body: sum(self, dim) / count(self, dim)

- func: mean(Tensor self, *, ScalarType? dtype=None) -> Tensor
  dtypes: floating
  body: mean(self, None)

- func: amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
  body: amax(self, dim)

- func: amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
  body: amin(self, dim)

- func: max(Tensor self) -> Tensor
  body: amax(self, None)

- func: min(Tensor self) -> Tensor
  body: amin(self, None)

- func: any(Tensor self) -> Tensor
  body: amax(self != 0, None)

- func: any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor
  body: amax(self != 0, dim)

- func: all(Tensor self) -> Tensor
  body: amin(self != 0, None)

- func: _is_all_true(Tensor self) -> Tensor
  body: amin(self != 0, None)

- func: all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor
  body: amin(self != 0, dim)

# The first of equal values wins, and a NaN beats everything.
- func: argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
  dtypes: floating, integer
  body: amin(where((self == amax(self, dim)) | isnan(self), index(self, dim), count(self, dim)), dim)

- func: argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
  dtypes: floating, integer
  body: amin(where((self == amin(self, dim)) | isnan(self), index(self, dim), count(self, dim)), dim)

- func: max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
  dtypes: floating, integer
  body: amax(self, dim), argmax(self, dim)

- func: min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)
  dtypes: floating, integer
  body: amin(self, dim), argmin(self, dim)

# In float64, like ATen, so that squares neither overflow nor vanish.
- func: var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor
  dtypes: floating
  body: |
    centered = double(self) - mean(double(self), dim)
    freedom = count(self, dim) - (1 if correction is None else correction)
    sum(centered * centered, dim) / (freedom if freedom > 0 else 0)

- func: std.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor
  dtypes: floating
  body: sqrt(var(self, dim, correction))

- func: logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor
  dtypes: floating
  body: |
    peak = amax(self, dim)
    shift = where(isinf(peak), 0, peak)
    log(sum(exp(self - shift), dim)) + shift

- func: _softmax(Tensor self, int dim, bool half_to_float) -> Tensor
  dtypes: floating
  body: |
    weight = exp(self - amax(self, dim))
    weight * (1 / sum(weight, dim))

# A row that is masked out entirely gives zeros.
- func: _safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor
  dtypes: floating
  body: |
    peak = amax(self, dim)
    weight = exp(self - peak)
    where(peak == -inf, 0, weight * (1 / sum(weight, dim)))

- func: _softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor
  dtypes: floating
  body: output * (grad_output - sum(grad_output * output, dim))

- func: _log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor
  dtypes: floating
  body: |
    shifted = self - amax(self, dim)
    shifted - log(sum(exp(shifted), dim))

- func: _log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor
  dtypes: floating
  body: grad_output - exp(output) * sum(grad_output, dim)

# In the losses, reduction 0 is "none", 1 is "mean" and 2 is "sum".
- func: mse_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor
  dtypes: floating
  body: |
    gap = self - target
    loss = gap * gap
    loss if reduction == 0 else mean(loss, None) if reduction == 1 else sum(loss, None)

- func: mse_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction) -> Tensor
  dtypes: floating
  body: |
    gap = self - target
    (2 / count(gap, None) if reduction == 1 else 2) * gap * grad_output

- func: huber_loss(Tensor self, Tensor target, int reduction=Mean, float delta=1.0) -> Tensor
  dtypes: floating
  body: |
    gap = abs(self - target)
    loss = where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))
    loss if reduction == 0 else mean(loss, None) if reduction == 1 else sum(loss, None)

- func: huber_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction, float delta) -> Tensor
  dtypes: floating
  body: |
    gap = self - target
    (1 / count(gap, None) if reduction == 1 else 1) * clamp(gap, -rounded(delta), rounded(delta)) * grad_output

- func: smooth_l1_loss(Tensor self, Tensor target, int reduction=Mean, float beta=1.0) -> Tensor
  dtypes: floating
  body: |
    gap = abs(self - target)
    loss = where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)
    loss if reduction == 0 else mean(loss, None) if reduction == 1 else sum(loss, None)

- func: binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, Tensor? pos_weight=None, int reduction=Mean) -> Tensor
  dtypes: floating
  body: |
    log_probability = minimum(self, 0) - log1p(exp(-abs(self)))
    plain = (1 - target) * self - log_probability * (1 if pos_weight is None else (pos_weight - 1) * target + 1)
    loss = plain if weight is None else plain * weight
    loss if reduction == 0 else mean(loss, None) if reduction == 1 else sum(loss, None)
