"""Gives a CUDA build of torch a GPU that computes nothing, so that all but the kernels themselves can run."""

import functools
import re
import subprocess
import warnings
from importlib.metadata import files
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

_CUDNN = ("convolution", "cudnn_batch_norm", "_scaled_dot_product_cudnn_attention")


def _header(package, name):
    return next(file.locate() for file in files(package) if file.as_posix().endswith(name))


def build(folder):
    """The library to preload."""
    driver, libraries = _header("nvidia-cuda-runtime", "/cuda.h"), Path(torch.__file__).with_name("lib")
    listed = [libraries / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")]
    needed = subprocess.run(["nm", "-Du", *listed], check=True, capture_output=True, text=True).stdout
    names = {*re.findall(r" (__cuda\w+|cuda[A-Z]\w+|cublas\w+|cu(?!File)[A-Z]\w+)", needed)}
    names |= {name + end for name in re.findall(r"CUDAAPI (cu\w+)", driver.read_text()) for end in ("", "_v2")}
    (rest := folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
    )
    includes = driver.parent, _header("nvidia-cuda-crt", "crt/host_defines.h").parents[1]
    command = ["c++", "-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in includes)]
    subprocess.run(
        [*command, Path(__file__).with_suffix(".cpp"), "-x", "c", rest, "-o", folder / "libcuda.so.1"], check=True
    )
    return folder / "libcuda.so.1"


def _shapes_only(op, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: _empty_like(x, "meta"), (args, kwargs))
    is_channels_last = "convolution" in str(op) and any(x.stride(1) == 1 for x in args[:2] if x.dim() == 4)

    def result(x):
        return _empty_like(x.to(memory_format=torch.channels_last) if is_channels_last and x.dim() == 4 else x, "cuda")

    return tree_map_only(torch.Tensor, result, op(*args, **kwargs))


def _empty_like(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def without_cudnn():
    """Its operators give uninitialised results for as long as the returned library lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in (name + end for name in _CUDNN for end in ("", "_backward")):
            library.impl(name, functools.partial(_shapes_only, getattr(torch.ops.aten, name).default), "CUDA")
    return library
