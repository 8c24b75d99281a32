"""Hypothesis strategies for small programs. Each statement is tried eagerly as it is drawn, so programs are valid."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

SCOPE = {"torch": torch, "F": F}


@dataclass
class Program:
    sizes: list[int]  # known to the set-up as `n`
    setup: list[str]  # defines the arguments, from `sample(...)` calls
    arguments: list[str]
    body: list[str]
    results: list[str]

    def __repr__(self):
        return "\n" + "\n".join(
            [f"n = {self.sizes}", *self.setup, self.definition, f"function({', '.join(self.arguments)})"]
        )

    @property
    def definition(self):
        parameters = ", ".join(f"x{position}" for position in range(len(self.arguments)))
        return "\n    ".join([f"def function({parameters}):", *self.body, f"return [{', '.join(self.results)}]"])

    def start(self, dtype=None):
        """The function, its arguments, the leaves behind them, and all that the set-up defined."""
        generator, leaves = torch.Generator().manual_seed(0), []

        def sample(shape, own_dtype, requires_grad):
            # Eighths, so that sums and products are exact and ties are common.
            numbers = torch.randint(-16, 17, shape, generator=generator, device="cpu") / 8
            leaves.append(numbers.to(torch.get_default_device(), dtype or own_dtype).requires_grad_(requires_grad))
            return leaves[-1]

        scope = SCOPE | {"sample": sample, "n": self.sizes}
        exec("\n".join([*self.setup, self.definition]), scope)
        arguments = [scope[name] for name in self.arguments]
        return scope["function"], arguments, [leaf for leaf in leaves if leaf.requires_grad], scope


class Draft:
    def __init__(self, draw, sizes, setup, arguments):
        self.draw, self.program = draw, Program(sizes, setup, arguments, [], [])
        self.names = [f"x{position}" for position in range(len(arguments))]
        self._replay()

    def _replay(self):
        self.scope = SCOPE | dict(zip(self.names, self.program.start()[1], strict=False))
        exec("\n".join(self.program.body), self.scope)

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def name(self):
        return self.pick(self.names[::-1])

    def fill(self, template):
        first = self.name()
        rank = self.scope[first].dim()
        fields = {"a": first, "new": f"t{len(self.names)}"}
        choices = {"b": self.names, "c": self.names, "d": range(max(rank, 1)), "keep": [True, False], "i": [0, 1, -1]}
        fields |= {field: self.pick(options) for field, options in choices.items() if f"{{{field}}}" in template}
        return template.format(**fields), fields

    def add(self, statement, new, accept=lambda tensor: True):
        try:
            exec(statement, self.scope)
            accepted = new not in self.scope or accept(self.scope[new])
        except (RuntimeError, IndexError, ValueError):
            accepted = False
        if not accepted:
            self._replay()
            return False
        self.program.body.append(statement)
        self.names += [new] * (new in self.scope)
        return True

    def finish(self):
        self.program.results = [self.names[-1], *self.draw(st.lists(st.sampled_from(self.names), max_size=3))]
        return self.program


ARGUMENT_VIEWS = [
    "{}",
    "{}",
    "{}.t()",
    "{}[1:]",
    "{}[:3]",
    "{}[:, ::2]",
    "{}[1]",
    "{}[:, 2]",
    "{}.view(2, -1)",
    "{}[1:, 1:]",
]
VIEWS = [
    *("{a}.transpose(0, {d})", "{a}.select({d}, {i})", "{a}.narrow({d}, 1, 2)", "{a}[::2]", "{a}.view(-1)"),
    *("{a}.reshape(2, -1)", "{a}.unsqueeze({d})", "{a}.squeeze()", "{a}.diagonal()", "{a}.detach()", "{a}.flatten()"),
    *("{a}.expand(2, *{a}.shape)", "{a}.chunk(2, {d})[{i}]", "{a}.unbind({d})[{i}]", "{a}.contiguous()", "{a}.data"),
    "{a}.unfold({d}, 2, 2)",
]
FRESH = ["{a} + {b}", "{a} * 2", "{a}.clone()", "{a} * {b}", "{a}.sum({d})", "torch.zeros_like({a})", "{a}.flip({d})"]
WRITES = [
    *("{a}.add_(1)", "{a}.mul_(2)", "{a}.add_({b})", "{a}.mul_({b})", "{a}.copy_({b})", "{a}.zero_()", "{a}.neg_()"),
    *("{a}[{i}] = 3", "{a}[{i}] += {b}", "{a}.cumsum_({d})", "{a}.relu_()", "torch.add({b}, 1, out={a})"),
]
RESTRIDES = ["{a}.t_()", "{a}.unsqueeze_({d})", "{a}.squeeze_()"]


@st.composite
def views_and_writes(draw):
    setup = [
        f"base{position} = sample(n, torch.float32, {draw(st.booleans())}) * 1"
        for position in range(draw(st.integers(1, 2)))
    ]
    bases, arguments = [f"base{position}" for position in range(len(setup))], []
    for position in range(draw(st.integers(1, 3))):
        source = draw(st.sampled_from(ARGUMENT_VIEWS)).format(draw(st.sampled_from(bases)))
        setup.append(f"given{position} = {source}")
        arguments.append(f"given{position}")
    draft = Draft(draw, [4, 4], setup, arguments)
    kinds = [(VIEWS, "{new} = %s")] * 4 + [(WRITES, "%s")] * 4 + [(FRESH, "{new} = %s")] * 2
    kinds += [(WRITES, "with torch.no_grad(): %s"), (RESTRIDES, "%s")]
    for _ in range(draw(st.integers(2, 9))):
        templates, form = draft.pick(kinds)
        statement, fields = draft.fill(form % draft.pick(templates))
        draft.add(statement, fields["new"])
    return draft.finish()


SIZES = [1, 2, 3, 5, 16, 17, 33]
LAYOUTS = [  # a view that has the wanted shape, of memory that is larger or ordered otherwise
    ("{}", "shape"),
    ("{}.permute(*range(len(shape))[::-1])", "shape[::-1]"),
    ("{}[..., ::2]", "(*shape[:-1], 2 * shape[-1])"),
    ("{}[..., 1:]", "(*shape[:-1], shape[-1] + 1)"),
    ("{}.expand(shape)", "(1, *shape[1:])"),
]
# These keep a result exact, if their operands are.
EXACT = [
    *("{a} + {b}", "{a} - {b}", "-{a}", "{a} * 2", "{a}.sum({d}, keepdim={keep})", "{a}.sum()", "{a}.sum((0, {d}))"),
    *("{a}.transpose(0, {d})", "{a}.flatten()", "{a}.unsqueeze({d})", "{a}.select({d}, {i})", "{a}[..., 1:]"),
    *("torch.cat([{a}, {b}], {d})", "{a}.contiguous()"),
]
# These jump or have kinks, so they are given only exact operands, on which both sides must take the same branch.
JUMPING = [
    *("{a}.relu()", "{a}.abs()", "torch.maximum({a}, {b})", "torch.where({a} > {b}, {a}, {c})", "{a}.floor()"),
    *("{a}.amax({d}, keepdim={keep})", "{a}.min()", "{a}.argmax({d}, keepdim={keep}) + {b}", "({a} < 0) * {b}"),
    *("{a}.clamp(-1, 1)", "{a}.long() % 3 + {b}", "({a} > 1).any({d}, keepdim=True) * {b}", "{a}.bfloat16() + {a}"),
]
SMOOTH = [
    *("{a} * {b}", "{a} / ({b}.square() + 1)", "{a}.tanh()", "{a}.sin()", "{a}.sigmoid()", "F.gelu({a})"),
    *("{a}.mean({d}, keepdim={keep})", "{a} - {a}.mean({d}, keepdim=True)", "{a}.softmax({d})", "{a}.logsumexp({d})"),
    *("{a}.var({d}, correction=0, keepdim={keep})", "F.layer_norm({a}, {a}.shape[{d}:], eps=0.5)"),
]


@st.composite
def pointwise_and_reductions(draw):
    shape = draw(st.lists(st.sampled_from(SIZES), min_size=1, max_size=3))
    dtype, trains = draw(st.sampled_from([torch.float32] * 3 + [torch.float64])), draw(st.sampled_from([0, 0, 1]))
    setup = []
    for position in range(draw(st.integers(1, 3))):
        dims = range(draw(st.integers(0, len(shape) - 1)) if position else 0, len(shape))
        setup.append(f"shape = [{', '.join('1' if position and draw(st.booleans()) else f'n[{dim}]' for dim in dims)}]")
        view, memory = draw(st.sampled_from(LAYOUTS))
        setup.append(f"given{position} = {view.format(f'sample({memory}, {dtype}, {bool(trains)})')}")
    draft = Draft(draw, shape, setup, [f"given{position}" for position in range(len(setup) // 2)])
    exact = set(draft.names)

    def is_tame(tensor):
        return tensor.numel() in range(1, 100_000) and tensor.abs().max() <= 256

    for _ in range(draw(st.integers(2, 7))):
        templates = draft.pick([EXACT, SMOOTH, JUMPING])
        statement, fields = draft.fill("{new} = " + draft.pick(templates))
        has_exact_operands = exact.issuperset(fields[key] for key in "abc" if key in fields)
        added = (has_exact_operands or templates is not JUMPING) and draft.add(statement, fields["new"], is_tame)
        if added and has_exact_operands and templates is not SMOOTH:
            exact.add(fields["new"])
    return draft.finish()


@st.composite
def at_other_sizes(draw, programs):
    """A program, and then the same one with larger sizes, and with sizes that may be 0 or 1."""
    program = draw(programs)
    larger = [size + draw(st.sampled_from([2, 4, 14])) * (size > 1) for size in program.sizes]
    smaller = [draw(st.sampled_from([0, 1, size])) for size in program.sizes]
    return [replace(program, sizes=sizes) for sizes in (program.sizes, larger, smaller)]
