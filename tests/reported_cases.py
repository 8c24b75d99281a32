"""Small programs whose behaviour must not change under compilation, model-written from kinds of reported fault."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = {}
# Dynamo itself gets these wrong before any backend runs; they must hold through aot_function and aot_module.
BROKEN_BY_DYNAMO = {
    "rank_change_through_noop_cast",
    "restride_in_place_is_seen_by_name",
    "module_hook_added_after_first_call",
    "straight_through_under_func_grad",
}
if torch.__version__ < "2.12":  # its graph keeps only one of the two gradients, and its requires_grad misses detach_
    BROKEN_BY_DYNAMO |= {"function_given_one_tensor_twice", "detach_in_place_cuts_one_branch"}


def case(f):
    CASES[f.__name__] = f
    return f


# ---- input mutation and aliased inputs ----


@case
def inputs_overlap_only_on_later_call(wrap):
    """Arguments that start sharing memory on a later call see each other's writes."""

    def f(acc, probe):
        acc.sub_(10)
        return probe * 3

    g = wrap(f)
    first = g(torch.arange(3.0), torch.arange(3.0))
    pool = torch.arange(5.0)
    second = g(pool[1:4], pool[0:3])
    return {"first": first, "second": second, "pool": pool}


@case
def backup_taken_before_update(wrap):
    """A copy made before its source is updated holds the old values."""

    def f(backup, live):
        backup[:] = live[:]
        live.mul_(0.5)

    backup, live = torch.zeros(2, 3), torch.arange(2.0, 8.0).view(2, 3)
    wrap(f)(backup, live)
    return {"backup": backup, "live": live}


@case
def mutated_input_returned_with_detached_alias(wrap):
    """Returning a detached alias of a mutated argument does not cut that argument's gradient."""

    def f(h):
        log = h.detach()
        h.add_(1).mul_(3)
        return log, h

    w = torch.tensor([1.0, -2.0], requires_grad=True)
    log, h = wrap(f)(w.clone())
    h.square().sum().backward()
    return {"log": log, "log_rg": log.requires_grad, "h": h, "grad": w.grad}


@case
def weight_clipped_under_no_grad(wrap):
    """A leaf changed under no_grad stays a leaf and is differentiated at its new value."""

    def f(w, x):
        with torch.no_grad():
            w.clamp_(-1, 1)
        return (w * w * x).sum()

    w = torch.tensor([-3.0, 0.5, 2.0], requires_grad=True)
    wrap(f)(w, torch.tensor([1.0, 2.0, 3.0])).backward()
    return {"w": w, "leaf": w.is_leaf, "grad": w.grad}


@case
def buffer_read_then_advanced(wrap):
    """Backward uses the buffer value that forward read, although forward then changes it."""

    def f(x, scale):
        y = torch.tanh(x * (scale + 1))
        scale.add_(0.5)
        return y.sum()

    g, scale, seen = wrap(f), torch.zeros(3), []
    for _ in range(2):
        x = torch.tensor([0.1, 0.4, -0.3], requires_grad=True)
        g(x, scale).backward()
        seen.append(x.grad)
    return {"grads": seen, "scale": scale}


@case
def overwrite_of_saved_tensor_is_caught(wrap):
    """Overwriting a tensor that an earlier op saved makes that op's backward raise."""

    def f(t):
        t[...] = 5

    w, t = torch.ones(3, requires_grad=True), torch.arange(3.0)
    loss = (w * t).sum()
    wrap(f)(t)
    try:
        loss.backward()
        error = None
    except RuntimeError as e:
        error = type(e).__name__
    return {"error": error, "t": t}


# ---- metadata mutation ----


@case
def input_transposed_and_unsqueezed(wrap):
    """In-place shape changes to an argument are visible to the caller on every call."""

    def f(m):
        m.t_()
        m.unsqueeze_(1)
        return m * 2

    g, seen = wrap(f), []
    for rows in (2, 4):
        m = torch.arange(rows * 3.0).view(rows, 3)
        seen.append((g(m), m, m.stride()))
    return seen


@case
def rank_change_through_noop_cast(wrap):
    """A cast to the same dtype is the tensor itself, so changing its rank changes the argument."""

    def f(m):
        m.to(torch.float32).unsqueeze_(0)
        return m + 1

    m = torch.arange(6.0).view(2, 3)
    return {"out": wrap(f)(m), "m": m}


@case
def restride_in_place_is_seen_by_name(wrap):
    """After as_strided_, the original name reports the new sizes and strides."""

    def f(x):
        t = x * 2
        t.as_strided_((3, 2), (1, 3))
        return t + 1, tuple(t.shape), t.stride()

    return wrap(f)(torch.arange(6.0))


@case
def scratch_argument_grown(wrap):
    """Growing an argument with resize_ and filling it is visible to the caller."""

    def f(scratch, x):
        scratch.resize_(2, 3).copy_(x)
        return scratch.sum(0)

    scratch = torch.zeros(2)
    return {"out": wrap(f)(scratch, torch.arange(6.0).view(2, 3)), "scratch": scratch}


@case
def storage_rebound_with_set(wrap):
    """After set_, the argument shares memory with the tensor it was pointed at."""

    def f(slot, donor):
        slot.set_(donor)
        slot.add_(1)
        return slot * 2

    slot, donor = torch.zeros(3), torch.arange(3.0)
    out = wrap(f)(slot, donor)
    donor.mul_(10)
    return {"out": out, "slot": slot, "donor": donor}


@case
def data_swap_keeps_pending_backward(wrap):
    """Assigning to .data does not invalidate a backward pass that is still to run."""

    def f(w, gathered):
        w.data = gathered

    w = nn.Parameter(torch.tensor([1.0, 2.0]))
    loss = (w * w).sum()
    wrap(f)(w, torch.tensor([5.0, 6.0]))
    loss.backward()
    return {"w": w, "grad": w.grad}


# ---- outputs that alias ----


@case
def reshaped_output_is_writable(wrap):
    """An output whose shape was changed in place can be edited and then differentiated."""

    def f(x):
        return (x + 3).t_()

    x = torch.arange(6.0).view(2, 3).requires_grad_()
    y = wrap(f)(x)
    y.relu_()
    y.square().sum().backward()
    return {"y": y, "grad": x.grad}


@case
def sibling_views_share_writes(wrap):
    """Two output views of one intermediate see each other's writes, and so does backward."""

    def f(x, w):
        h = F.linear(x, w)
        return h[0], h.flatten()

    x, w = torch.randn(2, 2, 3), torch.randn(4, 3, requires_grad=True)
    head, flat = wrap(f)(x, w)
    head *= 3
    flat.sum().backward()
    return {"flat": flat, "grad": w.grad}


@case
def equal_outputs_stay_separate(wrap):
    """Outputs with equal values keep separate memory and their own requires_grad."""

    def f(x):
        with torch.no_grad():
            target = x.cos()
        return target, x.cos(), torch.zeros_like(x), torch.zeros_like(x)

    outs = wrap(f)(torch.arange(3.0).requires_grad_())
    outs[0].fill_(9)
    outs[2].fill_(8)
    return {"outs": outs, "rg": [o.requires_grad for o in outs]}


# ---- as_strided, expand, layouts ----


@case
def as_strided_ignores_earlier_view(wrap):
    """as_strided addresses the storage, whatever view it is called on."""

    def f(m):
        m[:, 2].as_strided((3,), (1,), 1).mul_(-1)
        return m + 0.5

    m = torch.arange(9.0).view(3, 3)
    return {"out": wrap(f)(m), "m": m}


@case
def write_to_one_slot_of_expanded(wrap):
    """A write to one slot of an expanded tensor shows in every slot that shares it."""

    def f(x):
        wide = (x + 1)[:, None].expand(2, 3)
        wide[0, 2] = -5
        return wide * 2

    return [wrap(f)(torch.tensor([1.0, 2.0]))]


@case
def output_keeps_transposed_layout(wrap):
    """An elementwise result has the strides that eager picks from its first operand."""

    def f(a, b):
        return a.copysign(b), a // b

    a = torch.arange(1.0, 13.0).view(4, 3).t()
    outs = wrap(f)(a, torch.full((3, 4), -2.0))
    return {"outs": outs, "strides": [o.stride() for o in outs]}


@case
def tangents_in_any_layout(wrap):
    """Backward accepts contiguous, channels_last, permuted and broadcast output gradients."""
    conv = nn.Conv2d(2, 3, 1).to(memory_format=torch.channels_last)
    g, t, seen = wrap(nn.Sequential(conv, nn.Tanh())), torch.randn(2, 3, 4, 4), []
    x = torch.randn(2, 2, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    last = t.contiguous(memory_format=torch.channels_last)
    for tangent in (t, last, t.transpose(2, 3), t[:1, :1].expand_as(t)):
        y = g(x)
        seen.append((y.stride(), torch.autograd.grad(y, (x, conv.weight), tangent)))
    return seen


# ---- unused gradients, detach, hooks ----


@case
def unused_head_gets_no_gradient(wrap):
    """A weight that feeds only an unused output keeps grad None, so weight decay skips it."""

    def f(main, aux):
        return main.exp(), aux.exp()

    main, aux = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    wrap(f)(main, aux)[0].sum().backward()
    torch.optim.SGD([main, aux], lr=0.1, weight_decay=0.5).step()
    return {"aux_grad": aux.grad, "aux": aux, "main": main}


@case
def gradient_of_one_output_by_another(wrap):
    """An output computed from another output can be differentiated with respect to it."""

    def f(x):
        hidden = x.sin()
        return hidden, hidden.pow(3).sum()

    hidden, score = wrap(f)(torch.arange(3.0).requires_grad_())
    return {"grad": torch.autograd.grad(score, hidden, allow_unused=True)[0]}


@case
def detach_in_place_cuts_one_branch(wrap):
    """detach_ on an intermediate stops gradient through it and clears requires_grad."""

    def f(x):
        teacher = x.exp()
        teacher.detach_()
        return (teacher * x).sum(), teacher.requires_grad

    x = torch.tensor([0.5, 1.0], requires_grad=True)
    loss, flag = wrap(f)(x)
    loss.backward()
    return {"flag": flag, "grad": x.grad}


@case
def leaf_created_inside(wrap):
    """A tensor marked requires_grad_ inside the function is a leaf that collects gradient."""

    def f(x):
        probe = (x * 2).requires_grad_()
        return probe, probe.cos().sum()

    probe, loss = wrap(f)(torch.arange(3.0))
    loss.backward()
    return {"leaf": probe.is_leaf, "grad": probe.grad}


@case
def retained_grad_of_returned_intermediate(wrap):
    """retain_grad on a returned intermediate records the gradient from later ops inside."""

    def f(x):
        feat = x * x
        feat.retain_grad()
        return feat, feat.sin().sum()

    x = torch.arange(3.0).requires_grad_()
    feat, loss = wrap(f)(x)
    loss.backward()
    return {"feat_grad": feat.grad, "grad": x.grad}


@case
def hook_sees_summed_gradient(wrap):
    """A hook on an intermediate acts once, on the gradient summed over all its uses."""

    def f(x):
        h = x * 3
        early = h * 2
        h.register_hook(lambda grad: grad.clamp(max=2.5))
        return (early + h).sum()

    x = torch.ones(2, requires_grad=True)
    wrap(f)(x).backward()
    return {"grad": x.grad}


@case
def module_hook_added_after_first_call(wrap):
    """A backward hook put on a submodule after the first call takes effect."""
    net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    g, x = wrap(net), torch.ones(1, 2, requires_grad=True)
    before = torch.autograd.grad(g(x).sum(), x)
    net[0].register_full_backward_hook(lambda mod, gin, gout: (-gin[0],))
    return {"before": before, "after": torch.autograd.grad(g(x).sum(), x)}


@case
def saved_tensor_hooks_round_trip(wrap):
    """Pack and unpack hooks around a call are used for what it saves and keep gradients right."""

    def f(a, b):
        return (a * b).sum()

    packed = []

    def pack(t):
        packed.append(1)
        return -t.detach()

    a, b = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, torch.neg):
        loss = wrap(f)(a, b)
    loss.backward()
    return {"used": bool(packed), "grads": [a.grad, b.grad]}


# ---- custom autograd.Function ----


@case
def function_given_one_tensor_twice(wrap):
    """A tensor passed in two slots of a Function receives both slots' gradients."""

    class Mix(torch.autograd.Function):
        @staticmethod
        def forward(ctx, p, q):
            return 2 * p + 5 * q

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad, 5 * grad

    x = torch.ones(2, requires_grad=True)
    wrap(lambda t: Mix.apply(t, t))(x).sum().backward()
    return {"grad": x.grad}


@case
def straight_through_under_func_grad(wrap):
    """torch.func.grad uses a Function's own backward, not the slope of its forward."""

    class Round(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.round()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            return grad

    def f(x):
        return torch.func.grad(lambda t: (Round.apply(t) * 3).sum())(x)

    return [wrap(f)(torch.tensor([0.2, 1.7]))]


@case
def backward_updates_a_counter(wrap):
    """A buffer that a Function's backward increments changes once, and only in backward."""

    class Tally(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, steps):
            ctx.save_for_backward(steps)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(1)
            return grad * 2, None

    x, steps = torch.ones(2, requires_grad=True), torch.zeros(2)
    y = wrap(lambda t, s: Tally.apply(t, s))(x, steps)
    between = steps.clone()
    y.sum().backward()
    return {"between": between, "after": steps, "grad": x.grad}


# ---- randomness, checkpointing, autocast, modules ----


@case
def checkpoint_inside_replays_mask(wrap):
    """A checkpointed dropout differentiates the mask it applied, and draws anew each call."""

    def f(x):
        return checkpoint(lambda t: F.dropout(t.t().contiguous(), 0.5), x, use_reentrant=False)

    g, x = wrap(f), torch.ones(8, 16, requires_grad=True)
    y = g(x)
    y.sum().backward()
    return {"same_mask": torch.equal(x.grad.t(), y), "fresh": not torch.equal(g(x), y)}


@case
def tight_memory_budget_keeps_mask(wrap):
    """Asking to save no activations does not make backward draw a different dropout mask."""
    import torch._functorch.config as config

    x = torch.ones(128, requires_grad=True)
    with config.patch(activation_memory_budget=0.0):
        y = wrap(lambda t: F.dropout(t * t, 0.5))(x)
        y.sum().backward()
    return {"same_mask": torch.equal(x.grad, 2 * y)}


@case
def seed_gives_eager_stream(wrap):
    """With the same seed, compiled code draws the numbers that plain code draws."""

    def f(x):
        return x + torch.rand_like(x), F.dropout(x, 0.3)

    g, x, draws = wrap(f), torch.ones(32), []
    for fn in (f, g, g):
        torch.manual_seed(11)
        draws.append(torch.cat(fn(x)))
    return {"as_eager": torch.allclose(draws[0], draws[1]), "repeats": torch.equal(*draws[1:])}


@case
def full_precision_island_in_autocast(wrap):
    """A matmul that opts out of autocast also gets full precision gradients."""

    def f(x, w):
        with torch.autocast(x.device.type, enabled=False):
            return x @ w

    x, w = torch.randn(4, 8), torch.randn(8, 3, requires_grad=True)
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        y = wrap(f)(x, w)
    y.square().sum().backward()
    return {"y": y, "grad": w.grad}


@case
def batchnorm_twice_before_backward(wrap):
    """Two training calls before one backward give eager's gradients and running statistics."""
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3))
    g, a, b = wrap(net), torch.randn(5, 3), torch.randn(5, 3)
    ((g(a) * b).sum() + (g(b) * a).sum()).backward()
    net.eval()
    return {"eval": g(a), "buffers": list(net.buffers()), "grads": [p.grad for p in net.parameters()]}


@case
def tied_embedding_and_head(wrap):
    """A weight shared by two layers receives the sum of both gradients over several steps."""
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    net[1].weight = net[0].weight
    g, opt, ids = wrap(net), torch.optim.SGD(net.parameters(), 0.1), torch.tensor([1, 4, 1])
    for _ in range(2):
        opt.zero_grad()
        F.cross_entropy(g(ids), ids.roll(1)).backward()
        opt.step()
    return {"w": net[0].weight, "grad": net[0].weight.grad, "tied": net[0].weight is net[1].weight}


@case
def sparse_embedding_gradient(wrap):
    """An embedding that asks for sparse gradients gets them."""
    table = nn.Embedding(6, 2, sparse=True)
    wrap(lambda ids: table(ids).tanh())(torch.tensor([5, 0, 5])).sum().backward()
    return {"sparse": table.weight.grad.is_sparse, "grad": table.weight.grad.to_dense()}


# ---- higher order, repeated backward, forward mode ----


@case
def gradient_penalty(wrap):
    """A loss on the input gradient can itself be differentiated."""
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
    x = torch.randn(2, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(wrap(critic)(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [p.grad for p in critic.parameters()]


@case
def force_from_energy_inside(wrap):
    """autograd.grad called inside the function gives a result that can be trained on."""

    def f(pos, k):
        energy = (k * pos.cos()).sum()
        return -torch.autograd.grad(energy, pos, create_graph=True)[0]

    pos, k = torch.arange(3.0).requires_grad_(), torch.tensor(2.0, requires_grad=True)
    force = wrap(f)(pos, k)
    force.square().sum().backward()
    return {"force": force, "k": k.grad, "pos": pos.grad}


@case
def retain_graph_first_used_later(wrap):
    """retain_graph works on a later step although the first step did not use it."""
    net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1))
    g, x = wrap(net), torch.randn(2, 3)
    g(x).sum().backward()
    loss = g(x).sum()
    peek = torch.autograd.grad(loss, net[0].weight, retain_graph=True)
    loss.backward()
    return {"peek": peek, "grad": net[0].weight.grad}


@case
def dual_input_keeps_tangent(wrap):
    """A forward-mode tangent passes through the call."""
    import torch.autograd.forward_ad as fw

    g = wrap(lambda t: t.tanh() * t)
    with fw.dual_level():
        value, tangent = fw.unpack_dual(g(fw.make_dual(torch.arange(3.0), torch.full((3,), 2.0))))
    return {"value": value, "tangent": tangent}


@case
def batched_backward(wrap):
    """Backward can be vmapped over a stack of output gradients."""
    x = torch.arange(1.0, 4.0).requires_grad_()
    y = wrap(lambda t: t.log() * t.sum())(x)
    return [torch.vmap(lambda row: torch.autograd.grad(y, x, row)[0])(torch.eye(3))]


@case
def wrapper_subclass_with_plain_tangent(wrap):
    """A wrapper-subclass output accepts an ordinary tensor as its gradient."""
    from torch.utils._pytree import tree_map_only

    class Boxed(torch.Tensor):
        def __new__(cls, t):
            return cls._make_wrapper_subclass(cls, t.shape, strides=t.stride(), dtype=t.dtype, device=t.device)

        def __init__(self, t):
            self.inner = t

        def __repr__(self):
            return "Boxed"

        def __tensor_flatten__(self):
            return ["inner"], None

        @staticmethod
        def __tensor_unflatten__(parts, meta, size, stride):
            return Boxed(parts["inner"])

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            args, kwargs = tree_map_only(Boxed, lambda b: b.inner, (args, kwargs or {}))
            return tree_map_only(torch.Tensor, Boxed, op(*args, **kwargs))

    x = Boxed(torch.arange(3.0)).requires_grad_()
    y = wrap(lambda b: b.sin() * 2)(x)
    (grad,) = torch.autograd.grad(y, x, torch.ones(3))
    return {"type": type(y).__name__, "y": y.inner, "grad": getattr(grad, "inner", grad)}


# ---- dynamic shapes, data dependence, stale caches ----


@case
def lengths_vary_between_calls(wrap):
    """Values and gradients are right as the batch and length change, down to one and zero."""
    g, seen = wrap(lambda x: x.diff(dim=1).square().sum(1) / x.shape[1]), []
    for shape in ((2, 5), (3, 7), (4, 18), (1, 7), (0, 7)):
        x = torch.randn(shape, requires_grad=True)
        y = g(x)
        y.sum().backward()
        seen.append((y, x.grad))
    return seen


@case
def masked_rows_and_item(wrap):
    """Boolean selection and .item() follow each call's data, an empty selection included."""

    def f(x, keep):
        out = torch.zeros_like(x)
        out[keep] = x[keep].exp()
        return out.sum() * (keep.sum().item() + 1)

    g, seen = wrap(f), []
    for keep in ([True, False, True], [False] * 3):
        x = torch.arange(3.0).requires_grad_()
        y = g(x, torch.tensor(keep))
        y.backward()
        seen.append((y, x.grad))
    return seen


@case
def scheduled_clip_value(wrap):
    """A Python float used as a clamp bound takes its current value on each call."""

    def f(x, bound):
        return x.clamp(-bound, bound) * x.clamp(max=bound)

    g, x = wrap(f), torch.linspace(-4, 4, 9)
    return [g(x, bound) for bound in (0.5, 1.5, 2.5, 3.5)]


# ---- generated CPU code ----


@case
def zero_times_nonfinite(wrap):
    """Multiplying by zero keeps NaN and turns infinity into NaN."""
    return [wrap(lambda x: x * 0 + 1)(torch.tensor([float("inf"), 2.0, float("nan")]))]


@case
def float_floor_division_near_integer(wrap):
    """Float floor division does not round a quotient just under an integer up to it."""
    times, width = torch.tensor([2.0, 3.0, 4.0, 7.0]), torch.tensor([0.2, 0.3, 0.1, 2.0])
    return [wrap(lambda a, b: a // b)(times, width)]


@case
def integer_division_signs_and_zero(wrap):
    """Integer division follows Python's signs, and a zero divisor raises a catchable error."""
    g, a = wrap(lambda p, q: (p // q, p.div(q, rounding_mode="trunc"))), torch.tensor([-7, 7, -9])
    good, error = g(a, torch.tensor([2, -2, -4])), None
    try:
        g(a, torch.tensor([2, 0, 1]))
    except RuntimeError as e:
        error = type(e).__name__
    return {"good": good, "error": error}


@case
def narrow_integers_wrap_before_widening(wrap):
    """Narrow integer arithmetic wraps in its own width before a cast widens it."""

    def f(word, byte):
        return (word * 3).long(), byte.abs().neg().long()

    return wrap(f)(torch.tensor(2**30, dtype=torch.int32), torch.tensor([130, 7], dtype=torch.uint8))


@case
def explicit_bf16_rounding_is_kept(wrap):
    """Casting to bfloat16 and back really rounds, so the rounding error is not zero."""
    return [wrap(lambda w: w - w.bfloat16().float())(torch.linspace(100, 101, 7))]


@case
def argmax_ties_and_nan(wrap):
    """argmax picks the first of equal values, and the first NaN if there is one."""
    x = torch.zeros(3, 37)
    x[1, [20, 5, 36]] = 4.0
    x[2, [33, 18]] = float("nan")
    return wrap(lambda t: (t.argmax(1), t.argmin(1), t.max(1).values))(x)


@case
def deviation_at_extreme_scales(wrap):
    """The standard deviation of very large or very small floats neither overflows nor vanishes."""
    scale = torch.tensor([1e25, 1.0, 1e-25])
    return [wrap(lambda t: t.std(1))(scale[:, None] * torch.arange(12.0)) / scale]


@case
def long_sum_stays_accurate(wrap):
    """A float32 sum of four million terms is within one part in ten thousand of the truth."""
    tenths, copies = torch.full((16,), 0.1), 1 << 18
    total = wrap(lambda t: t.repeat(copies).sum())(tenths)
    return {"accurate": abs(total.item() / (tenths.double().sum().item() * copies) - 1) < 1e-4}


@case
def bad_indices_are_rejected(wrap):
    """index_select raises on negative and too large indices instead of returning a row."""
    g, table, raised = wrap(lambda t, i: t.index_select(0, i) + 1), torch.arange(6.0).view(3, 2), []
    for index in (2, -2, 3):
        try:
            g(table, torch.tensor([0, index]))
            raised.append(False)
        except (IndexError, RuntimeError):
            raised.append(True)
    return {"raised": raised}


@case
def gradient_of_sign_as_input(wrap):
    """The all-zero gradient that autograd returns for sgn can be fed to a compiled function."""
    w = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
    (step,) = torch.autograd.grad(w.sgn().sum(), w)
    return [wrap(lambda t: t[1:].exp())(step)]
