"""Kernels as users write them, and functions around them. They run in Triton's interpreter, and on a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale(source, target, factor, count, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = target + at
    tl.store(places, tl.load(source + at, at < count).to(target.dtype.element_ty) * factor, at < count)


@triton.jit
def put(place, x):
    tl.store(place, x)


@triton.jit
def through_a_helper(source, first, second, third):
    for _ in range(2):
        chosen = second
        second = third
    put(first, tl.load(tl.multiple_of(source, 4)))
    tl.atomic_add(chosen, 1.0)


def launch(kernel, x, out, **settings):
    kernel[lambda given: ((x.numel() + given["BLOCK"] - 1) // given["BLOCK"],)](x, out, 3.0, x.numel(), **settings)
    return out


def with_a_backward(kernel, **settings):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return launch(kernel, x, torch.empty_like(x), **settings)

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.contiguous()
            return launch(kernel, gradient, torch.empty_like(gradient), **settings)

    def scenario(wrap, device):
        function, seen = wrap(lambda x: Scale.apply(x.sin()).cos()), []
        for size in (50, 70, 90):
            x = torch.randn(size, device=device, requires_grad=True)
            seen += [y := function(x), torch.autograd.grad(y.sum(), x)]
        return seen

    return scenario


def in_place(kernel):
    def function(x):
        before = x + 1
        launch(kernel, x, x, BLOCK=8)
        return before, x * 2

    def scenario(wrap, device):
        compiled, x = wrap(function), torch.randn(40, device=device)
        return [compiled(x) for _ in range(2)], x

    return scenario
