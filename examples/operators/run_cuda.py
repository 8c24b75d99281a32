"""Builds my_add for the GPU in two ways, and checks it and its backward against torch's own.

python examples/operators/run_cuda.py [nvrtc] [nvcc]
"""

import sys
from pathlib import Path

import torch

from foregrad import ops

FOLDER = Path(__file__).parent

CPP = """
TORCH_LIBRARY(nvcc_ops, m) { m.def("my_add(Tensor self, Tensor other, *, float alpha=1) -> Tensor"); }
"""

CUDA = """
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

template <typename T>
__global__ void add_kernel(const T *self, const T *other, T alpha, T *out, int64_t count) {
    int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (i < count) out[i] = self[i] + alpha * other[i];
}

at::Tensor my_add(const at::Tensor &self, const at::Tensor &other, double alpha) {
    TORCH_CHECK(self.sizes() == other.sizes() && self.dtype() == other.dtype() && self.device() == other.device(),
                "my_add takes tensors of one shape, dtype and device");
    c10::cuda::CUDAGuard guard(self.device());
    at::Tensor a = self.contiguous(), b = other.contiguous(), out = at::empty(self.sizes(), self.options());
    int64_t count = out.numel();
    if (count == 0) return out;
    AT_DISPATCH_FLOATING_TYPES(out.scalar_type(), "my_add", [&] {
        add_kernel<scalar_t><<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
            a.const_data_ptr<scalar_t>(), b.const_data_ptr<scalar_t>(), alpha, out.mutable_data_ptr<scalar_t>(), count);
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
}

TORCH_LIBRARY_IMPL(nvcc_ops, CUDA, m) { m.impl("my_add", my_add); }
"""


def nvrtc():
    """It needs no toolkit. The shape rule and the backward come with the operator."""
    host, kernel = (FOLDER / "my_add.c").read_text(), (FOLDER / "my_add.cu").read_text()
    return ops.load_inline(host, cuda_sources=kernel, namespace="nvrtc_ops")


def nvcc():
    """As it would be written for torch.utils.cpp_extension.load_inline."""
    ops.load_inline(name="my_extension", cpp_sources=CPP, cuda_sources=CUDA, is_python_module=False, verbose=False)

    def keep_alpha(ctx, inputs, keyword_only_inputs, output):
        ctx.alpha = keyword_only_inputs["alpha"]

    torch.library.register_fake("nvcc_ops::my_add", lambda self, other, *, alpha=1: self.new_empty(self.shape))
    torch.library.register_autograd(
        "nvcc_ops::my_add", lambda ctx, grad: (grad, ctx.alpha * grad), setup_context=keep_alpha
    )
    return torch.ops.nvcc_ops


def check(myops):
    def ours(x, y):
        return myops.my_add(x, y, alpha=2).tanh()

    for dtype in (torch.float32, torch.float64):
        x, y, tangent = torch.randn(3, 300, 200, dtype=dtype, device="cuda")
        inputs = x.clone().requires_grad_(), y.T.contiguous().T.requires_grad_()
        expected = torch.add(*inputs, alpha=2).tanh()
        gradients = torch.autograd.grad(expected, inputs, tangent)
        for function in (ours, torch.compile(ours, backend="foregrad", fullgraph=True, options={"fallback": False})):
            torch.testing.assert_close(result := function(*inputs), expected)
            torch.testing.assert_close(torch.autograd.grad(result, inputs, tangent), gradients)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("This example needs an NVIDIA GPU, and torch finds none. run.py has my_add for the CPU.")
        sys.exit()
    ways = {way.__name__: way for way in (nvrtc, nvcc)}
    for name in sys.argv[1:] or ways:
        check(ways[name]())
        print(f"{name}: my_add matches torch, forward and backward, eagerly and compiled")
