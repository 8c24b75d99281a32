"""A device is registered for good, so the cases run in a child process: this file, as a script."""

import copy
import gc
import io
import json
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import foregrad
import foregrad.devices

EXAMPLE = Path(__file__).parents[1] / "examples" / "npu"
STRICT = {"fallback": False}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def like_cpu(program):
    """A case in which `program(device)` must give the same tensors on the device as on the CPU."""

    def compare(chip):
        results = []
        for device in ("cpu", "npu"):
            torch.manual_seed(0)
            results.append(list(program(device)))
        assert results[0]
        for expected, actual in zip(*results, strict=True):
            assert actual.device == torch.device("npu:0")
            assert_close(actual, expected, check_device=False, equal_nan=True)

    CASES[program.__name__] = compare
    return program


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def gradients(model, output):
    output.square().sum().backward()
    return [output, *(parameter.grad for parameter in model.parameters()), *model.buffers()]


# Memory and kernels


@case
def memory_is_the_chips(chip):
    x = torch.arange(100.0).to("npu")
    assert chip.blocks == {x.data_ptr(): 400}
    assert torch.npu.memory_allocated() == torch.accelerator.memory_allocated() == 400
    chip.write(x.data_ptr() + 4, torch.tensor([-5.0]).numpy().view("uint8"))
    view = x[1:]
    del x
    assert view[0].item() == -5
    del view
    assert chip.blocks == {}
    assert torch.npu.memory_allocated() == 0


@case
def own_kernels_run_or_decline(chip):
    a, b = torch.randn(3, 4), torch.randn(5, 4)
    assert_close((a.npu() @ b.npu().T).relu().cpu(), (a @ b.T).relu())
    assert chip.executed == {"matmul": 1, "maximum": 1}
    assert_close((a.npu().double() @ b.npu().double().T).cpu(), a.double() @ b.double().T)
    assert_close((a.npu() * 2).cpu(), a * 2)
    assert chip.executed == {"matmul": 1, "maximum": 1, "multiply": 1}
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a.npu() @ b.npu()


@case
def out_of_memory(chip):
    with pytest.raises(torch.OutOfMemoryError, match=r"npu is out of memory.*1073741824 bytes.*are in use"):
        torch.empty(2**28, device="npu")
    x = torch.ones(2, device="npu")
    with pytest.raises(torch.OutOfMemoryError):
        x.resize_(2**28)
    assert x.tolist() == [1, 1]


@case
def a_failing_driver_raises(chip):
    x = torch.ones(2, device="npu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chip, "_bytes", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            x.cpu()
        patch.undo()
        patch.setattr(chip, "lock", None)
        with pytest.raises(RuntimeError, match="npu could not allocate 8 bytes: TypeError"):
            x.clone()
    assert x.tolist() == [1, 1]


@case
def a_tensor_dies_while_an_exception_unwinds(chip):
    with pytest.raises(ZeroDivisionError):
        print(torch.ones(2, device="npu"), 1 / 0)
    assert chip.blocks == {}


@case
def mistakes_raise(chip):
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, 3, device="npu") @ torch.ones(3, 3)
    with pytest.raises(RuntimeError, match="There is no npu:1"):
        x.to("npu:1")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(IndexError, match="out of bounds"):
        x[torch.tensor([3])]
    with pytest.raises(RuntimeError, match="negative dimension"):
        torch.empty(-1, device="npu")
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        x.as_strided((4,), (1,))
    with pytest.raises(NotImplementedError, match="holds no sparse"):
        x.to_sparse()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0"):
        x.sum()


# The fallback


@like_cpu
def copies(device):
    x = torch.randn(2, 3, 4, 5)
    yield x.to(device, torch.float16, non_blocking=True)
    yield x[:, 1:, ::2].to(device)
    yield torch.zeros(3, 8, device=device)[:, ::2].copy_(torch.arange(4))
    yield torch.empty(0, 3).to(device) + 1
    moved = x.to(device, memory_format=torch.channels_last)
    assert moved.stride() == moved.sin().stride() == (60, 1, 15, 3)
    yield moved


@like_cpu
def writes_through_views(device):
    x = torch.arange(120.0, device=device).view(10, 12)
    x[7:, 1::3].neg_()
    x.T[2].add_(x.T[2])
    x.diagonal().fill_(7)
    x[x > 110] = 0
    x[torch.tensor([1, 3]), 2] += 1
    x.unfold(1, 2, 6)[5].zero_()
    x.view(torch.int32)[9, 0] = 0
    yield x


@like_cpu
def out_arguments(device):
    x = torch.randn(3, 4, device=device)
    values, indices = x.new_empty(0), x.new_empty(0, dtype=torch.long)
    assert torch.max(x, 1, out=(values, indices))[0] is values
    large = torch.zeros(6, 8, device=device)
    torch.cumsum(x, 0, out=large[3:, ::2])
    yield from (values, indices, large, torch.add(x, 1, out=x), torch.nonzero(x > 1, out=indices.new_empty(0)))


@like_cpu
def resizing(device):
    x = torch.arange(4.0, device=device)
    view = x[1:]
    x.resize_(5, 100)[0, 2] = 9
    yield view
    yield x.new_empty(0).set_(x)[0, :4]
    yield x.set_()


@like_cpu
def lists(device):
    xs = [torch.randn(2, 3, device=device) for _ in range(3)]
    torch._foreach_add_(xs, 1)
    yield from (*xs, torch.cat(xs, 1), torch.stack(xs), *torch.unique(xs[0] > 1, return_counts=True))


@like_cpu
def numbers_do_not_widen_dtypes(device):
    half, small = torch.tensor(3.0, device=device).half(), torch.tensor(3, device=device, dtype=torch.int8)
    yield from (half + 1.5, 2 - small, small / 2, small % 2, 7 % small, small & 1, torch.xlogy(2, half))
    yield torch.ones(2, device=device) + torch.tensor(2.0)


@like_cpu
def conjugates(device):
    z = torch.randn(3, 3, dtype=torch.complex64, device=device)
    yield from (z.conj() @ z, z.conj() + 1, z.conj().imag @ z.real, z.conj().imag * 2)


@like_cpu
def random_numbers(device):
    yield from (torch.rand(5, device=device), torch.randperm(9, device=device), torch.randint(9, (4,), device=device))
    yield torch.zeros(4, 4, device=device)[:, 1].normal_()
    yield torch.randn(5, device=device, generator=torch.Generator(device).manual_seed(3))
    x = torch.ones(50, device=device, requires_grad=True)
    y = checkpoint(lambda x: functional.dropout(x).sin(), x, use_reentrant=False)
    yield from (y, *torch.autograd.grad(y.sum(), x))


@like_cpu
def layers(device):
    image = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.SiLU(), nn.MaxPool2d(2), nn.GroupNorm(1, 3))
    yield from gradients(image.to(device), image(torch.randn(2, 2, 6, 6, device=device)))
    text = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0))
    yield from gradients(text.to(device), text(torch.randint(9, (5, 2), device=device)))
    for recurrent in (nn.LSTM(3, 4, 2), nn.GRU(3, 4), nn.GRU(3, 4, bias=False)):
        yield from gradients(recurrent.to(device), recurrent(torch.randn(5, 2, 3, device=device))[0])


@like_cpu
def optimizers(device):
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        for kind, extra in ((torch.optim.Adam, {}), (torch.optim.SGD, {"momentum": 0.9})):
            model = mlp().to(device)
            optimizer = kind(model.parameters(), lr=0.1, **options, **extra)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(5, 4, device=device)).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            yield from model.parameters()


@like_cpu
def derivatives_of_other_kinds(device):
    x = torch.randn(4, device=device, requires_grad=True)
    (first,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
    yield from torch.autograd.grad(first.sum(), x)
    yield from torch.func.jvp(lambda y: y * x.detach() + x.detach(), (x.detach(),), (torch.ones_like(x),))
    yield torch.func.jacrev(torch.sin)(x)


@case
def custom_operators_fall_back(chip):
    def shift(x):
        x.numpy()[:] += 1

    library = torch.library.Library("on_cpu", "DEF")
    library.define("shift(Tensor(a!) x) -> ()")
    library.define("tail(Tensor(a) x) -> Tensor(a)")
    library.impl("shift", shift, "CPU")
    library.impl("tail", lambda x: x[1:], "CPU")
    x = torch.zeros(40, device="npu")
    torch.ops.on_cpu.shift(torch.ops.on_cpu.tail(x[37:]))
    assert x.tolist() == [0] * 38 + [1, 1]


@case
def modes_of_the_cpu_do_not_reach_the_fallback(chip):
    with torch.autocast("cpu"), torch.device("npu"), torch.inference_mode():
        x = torch.ones(1, 2, 3, 3)
        y = functional.conv2d(x, x)
    assert (y.dtype, y.device.type, y.item()) == (torch.float32, "npu", 18)


# What people do with tensors


@case
def printing(chip):
    x = torch.tensor([1.5, -2], device="npu", requires_grad=True)
    assert repr(x) == "tensor([ 1.5000, -2.0000], device='npu:0', requires_grad=True)"
    assert (x[0].item(), x.tolist(), f"{x[1]:.1f}", bool(x[0] > 1)) == (1.5, [1.5, -2], "-2.0", True)


@case
def deepcopy(chip):
    model = mlp().npu()
    twin = copy.deepcopy(model)
    assert_close(twin.state_dict(), model.state_dict())
    nn.init.zeros_(twin[0].weight)
    assert model[0].weight.count_nonzero() == 32
    x = torch.zeros(4, device="npu")
    whole, part = copy.deepcopy([x, x[2:]])
    part += 1
    assert (whole.tolist(), x.tolist()) == ([0, 0, 1, 1], [0] * 4)


@case
def moving_keeps_tied_weights(chip):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    model.to("npu")
    assert model[1].weight is model[0].weight
    assert model[0].weight.is_npu


@case
def saving_and_loading(chip):
    model, other, file = mlp().npu(), mlp().npu(), io.BytesIO()
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    assert_close(state, model.state_dict())
    other.load_state_dict(state)
    assert_close(other.cpu().state_dict(), torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))


@case
def an_exception_in_a_backward_hook(chip):
    def refuse(gradient):
        raise KeyError("from the hook")

    model = mlp().npu()
    for run in (
        model,
        foregrad.aot_module(model, options=STRICT),
        torch.compile(model, backend="foregrad", options=STRICT),
    ):
        x = torch.ones(3, 4, device="npu", requires_grad=True)
        with x.register_hook(refuse), pytest.raises(KeyError, match="from the hook"):
            run(x).sum().backward()
        run(x).sum().backward()
        assert_close(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


@case
def backward_in_another_thread(chip):
    x, errors = torch.ones(2, device="npu", requires_grad=True), []

    def work():
        with x.register_hook(lambda gradient: 1 / 0):
            try:
                (x * 3).sum().backward()
            except ZeroDivisionError as error:
                errors.append(str(error))
        foregrad.aot_function(lambda x: (x * 3).sum(), options=STRICT)(x).backward()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert (errors, x.grad.tolist()) == (["division by zero"], [3, 3])


@case
def pinned_memory(chip):
    data = torch.arange(8.0)
    assert data.pin_memory()[3:].is_pinned()
    assert not data.is_pinned()
    for workers in (0, 1):
        batches = list(torch.utils.data.DataLoader(data, batch_size=4, pin_memory=True, num_workers=workers))
        assert all(batch.is_pinned() for batch in batches)
        assert torch.cat([batch.to("npu", non_blocking=True) for batch in batches]).tolist() == data.tolist()


@case
def a_second_device_is_refused(chip):
    for name in ("npu", "tpu"):
        with pytest.raises(foregrad.ForegradError, match="'npu' has taken it"):
            foregrad.devices.register(name, allocate=print, free=print, copy_to_device=print, copy_to_host=print)
    assert torch.ones(2, device="npu").sum().item() == 2


# Compiled


@case
def training(chip):
    import train

    expected = train.train("cpu")
    assert expected[-1] < expected[0] / 5
    for way in ("eager", "torch.compile", "aot_module"):
        chip.executed.clear()
        assert_close(train.train("npu", way), expected)
        assert chip.executed["matmul"] == 20 * 5


@case
def compiled_like_eager(chip):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.GELU(), nn.Flatten(2), nn.LayerNorm(4), nn.Dropout()
    original = nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8)).npu()
    for make in (
        lambda model: foregrad.aot_module(model, options=STRICT),
        lambda model: foregrad.aot_module(model, dynamic=True, options=STRICT),
        lambda model: torch.compile(model, backend="foregrad", fullgraph=True, options=STRICT),
    ):
        results = []
        for wrap in (lambda model: model, make):
            torch.manual_seed(0)
            model = wrap(copy.deepcopy(original))
            results.append([gradients(model, model(torch.randn(size, 2, 4, 4).npu())) for size in (5, 6)])
        assert_close(*results)


@case
def compiled_recurrent_layers(chip):
    x = torch.randn(3, 2, 4).npu()
    for layer in (nn.LSTM(4, 2).npu(), nn.GRU(4, 2).npu()):
        compiled = foregrad.aot_module(copy.deepcopy(layer), options=STRICT)
        assert_close(gradients(compiled, compiled(x)[0]), gradients(layer, layer(x)[0]))
        with torch.inference_mode():
            assert_close(compiled(x), layer(x))


@case
def compiled_across_devices(chip):
    def function(x, y):
        x.mul_(2)
        return (x.cpu().exp() + y).sin().to("npu") + torch.arange(3, device="npu")

    x, y = torch.randn(3), torch.randn(3, requires_grad=True)
    for compiled in (
        foregrad.aot_function(function, options=STRICT),
        torch.compile(function, backend="foregrad", options=STRICT),
    ):
        results = []
        for run in (function, compiled):
            result = run(own := x.npu(), y)
            results.append([own, result, torch.autograd.grad(result.sum(), y)])
        assert_close(*results)


@case
def a_strided_write_keeps_what_another_thread_put_in_its_gaps(chip):
    library, x = torch.library.Library("gaps", "FRAGMENT"), torch.zeros(2, 3, 4, device="npu")

    def bump(tensor):
        tensor.add_(1)
        (thread := threading.Thread(target=x[:, :, 2:].fill_, args=(5,))).start()
        thread.join()

    library.define("bump(Tensor(a!) x) -> ()")
    library.impl("bump", bump, "CPU")
    (outer := threading.Thread(target=torch.ops.gaps.bump, args=(x[:, :, :2].transpose(0, 2),))).start()
    outer.join()
    x = x.cpu()  # torch keeps `bump`, and with it `x`
    assert x.equal(torch.tensor([1.0, 1, 5, 5]).expand(2, 3, 4))


def run_cases():
    sys.path.insert(0, str(EXAMPLE))
    from npu import chip

    outcomes = {}
    for name, function in CASES.items():
        chip.executed.clear()
        try:
            function(chip)
            gc.collect()
            assert chip.blocks == {}, "memory leaked"
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        gc.collect()
    return outcomes


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(EXAMPLE), *sys.path])}
    command = [sys.executable, "-X", "faulthandler", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def outcomes():
    result = python(__file__)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_the_example_device(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]


@pytest.mark.slow
def test_registering_late_and_exiting():
    script = """
import atexit
import pytest, torch
import foregrad.devices
from chip import Chip

atexit.register(lambda: print(torch.ones(3, device="late").sum().item()))
torch.ones(1, requires_grad=True).sum().backward()  # autograd counts the devices now
chip, calls = Chip(), []
driver = dict(allocate=chip.allocate, free=chip.free, copy_to_device=chip.write, copy_to_host=chip.read)

with pytest.MonkeyPatch.context() as patch:
    patch.setenv("CXX", "false")
    with pytest.raises(foregrad.ForegradError, match="compiler failed"):
        foregrad.devices.register("early", **driver)

def sin(x, *, out):
    calls.append(out.shape)
    return NotImplemented

driver["allocate"] = lambda size: 0 if size == 77 else chip.allocate(size)
device = foregrad.devices.register("late", **driver, kernels={"aten::sin.out": sin})
x = torch.zeros(2, device=device, requires_grad=True)
y = x.sin().sin_()
y.sum().backward(retain_graph=True)
assert x.grad.tolist() == [1, 1] and calls == [(2,), (2,)]
foregrad.aot_function(lambda x: (x * 2).sum(), options={"fallback": False})(x).backward()
assert x.grad.tolist() == [3, 3]
with pytest.raises(RuntimeError, match="allocate returned 0"):
    torch.empty(77, dtype=torch.uint8, device=device)
torch.kept = cycle = [x, y, torch.ones(2).pin_memory()]
cycle.append(cycle)
"""
    result = python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "3.0\n", "")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": None}, TypeError, "is a str"),
        ({"name": "npu:0"}, ValueError, "lower-case letters"),
        ({"name": "xla"}, ValueError, "already uses"),
        ({"name": "train"}, ValueError, "already uses"),
        ({"name": "leaf"}, ValueError, "already uses"),
        ({"free": None}, TypeError, "`free` must be a function"),
        ({"kernels": [print]}, TypeError, "maps names"),
        ({"kernels": {"mm": print}}, ValueError, "Did you mean 'aten::mm'"),
        ({"kernels": {"aten::add.tensor": print}}, ValueError, "Did you mean 'aten::add.Tensor'"),
        ({"kernels": {torch.mm: print}}, ValueError, "No operator is named"),
        ({"kernels": {"aten::mm": 1}}, TypeError, "must be a function"),
        ({"kernels": {"aten::view": print}}, ValueError, "foregrad provides it"),
        ({"kernels": {"aten::linear": print}}, ValueError, "would break autograd"),
        ({}, foregrad.ForegradError, "CXX=no-such-compiler is not a program"),
    ],
)
def test_bad_arguments_register_nothing(monkeypatch, arguments, error, message):
    monkeypatch.setenv("CXX", "no-such-compiler")  # so even a missed mistake cannot register in this process
    driver = dict.fromkeys(("allocate", "free", "copy_to_device", "copy_to_host"), print)
    with pytest.raises(error, match=message):
        foregrad.devices.register(**{"name": "npu", **driver, **arguments})
    assert not hasattr(torch, "npu")
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"


if __name__ == "__main__":
    print(json.dumps(run_cases()))
