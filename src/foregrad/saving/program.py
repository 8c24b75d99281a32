"""Writes a compiled function to a file, and reads it back as a module."""

import contextlib
import functools
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any, cast

import torch
from torch import nn

from foregrad import backends, torch_compat
from foregrad.backends.program import Program
from foregrad.errors import CompilerMissing, ForegradError, Unsupported
from foregrad.ir.sizes import Scope
from foregrad.jit.answers import Answers
from foregrad.jit.fixed import Fixed, Prepared, prepared_from
from foregrad.jit.function import Compiled
from foregrad.native import compiler
from foregrad.partition import default_partition, min_cut_partition
from foregrad.plans.budgeted import BudgetedPlan
from foregrad.plans.handover import HandoverPlan
from foregrad.plans.plan import FusedPlan, Plan
from foregrad.plans.program_cache import environment
from foregrad.saving import archive, structures
from foregrad.saving.modules import ModuleReader, ModuleWriter, Skeleton
from foregrad.saving.state import SavedState, as_saved
from foregrad.saving.traces import TraceReader, TraceWriter, read_symbols, write_symbols
from foregrad.serial import Decoder, Encoder, NotSerializable
from foregrad.state.guard import Guarded

_PARTITIONERS = {"default": default_partition, "min_cut": min_cut_partition}
_REMEDY = "Call it once in the same way before saving. With dynamic=True, one call stands for all sizes above 1."


class SavedProgram(Skeleton):
    """It holds the parameters and buffers under the names that they had, in modules that have nothing else."""

    program: Fixed

    def __getattr__(self, name: str) -> Any:
        """It stands for what `aot_module` gave, and for the module in that."""
        return (
            self if name == "orig_module" and name not in torch_compat.child_table(self) else super().__getattr__(name)
        )

    @torch_compat.hidden_from_dynamo
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.program.call(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must use its own parameters. They travel beside the file, so that what shares them still does.

        Plain pickle runs any code, so a signature would add nothing. `torch.load` calls only the functions on its list
        and passes them no keywords, so listing `read` there does not get round the check.
        """
        write(self.program, self, file := io.BytesIO(), is_for_pickle=True)
        state = {
            path: {name: item for name, item in vars(module).items() if not _is_in_file(module, item)}
            for path, module in self.named_modules()
        }
        return functools.partial(read, trust=True), (io.BytesIO(file.getvalue()),), state

    def __setstate__(self, state: dict[str, dict[str, Any]]) -> None:
        for path, attributes in state.items():
            table = vars(self.get_submodule(path))
            for name, item in attributes.items():
                if isinstance(table.get(name), dict):
                    table[name].update(item)  # the program holds on to it
                else:
                    table[name] = item


def _is_in_file(module: nn.Module, item: Any) -> bool:
    return isinstance(item, Fixed) or item is torch_compat.child_table(module)


def write(compiled: Compiled, root: nn.Module | None, file: archive.File, is_for_pickle: bool = False) -> None:
    try:
        prepared = [*(compiled.prepared if isinstance(compiled, Fixed) else _prepared(compiled))]
        if refusal := next(iter(compiled.refusals.values()), None):
            raise ForegradError(f"Calls that go through Dynamo cannot be saved. They do because {refusal}")
        if not prepared and compiled.has_warned:
            raise ForegradError("There is nothing to save: it ran eagerly, for the reason in its FallbackWarning.")
        if not prepared and compiled.variants:
            raise ForegradError(
                "There is nothing to save: Python state has changed since it was compiled. Call it again."
            )
        if not prepared:
            raise ForegradError("There is nothing to save yet. Call it first: what it has compiled by then is saved.")
        states = [cast(SavedState, variant.state) for variant in prepared if variant.state]
        if not all(state.has_same_structure() for state in states):
            raise NotSerializable("a hook or a child that a module was given after loading")
        modules = ModuleWriter(root, states, with_tensors=not is_for_pickle)
        members: dict[str, bytes] = {}
        variants = [_write_variant(variant, f"variants/{n}/", modules, members) for n, variant in enumerate(prepared)]
    except NotSerializable as error:
        raise ForegradError(f"This function cannot be saved, since it takes, returns or uses {error}.") from error
    manifest = {
        "written_by": {"foregrad": version("foregrad"), "torch": torch.__version__},
        "environment": environment(),
        "dynamic": compiled.numbers_vary,
        "modules": modules.modules,
        "tensors": modules.tensors,
        "variants": variants,
    }
    archive.write(file, manifest, members, modules.storages, signs=not is_for_pickle)


def _prepared(compiled: Compiled) -> Iterator[Prepared]:
    trees: dict[str, Any] = {}
    compiled.settle()
    for (arguments, state), variants in compiled.current_variants().items():
        for captured, plan in (variant.made_from for variant in variants if variant.made_from and variant.run):
            if not isinstance(plan, FusedPlan):
                raise NotSerializable("a compiler or a partitioner that is not foregrad's")
            plan = plan.plain() if isinstance(plan, HandoverPlan) else plan
            if not captured.is_plain:
                raise NotSerializable("a tensor subclass" if captured.shells else "written inputs that overlap")
            if isinstance(described := structures.describe_arguments(arguments), NotSerializable):
                raise described
            if trees.setdefault(repr(described), arguments) != arguments:
                raise NotSerializable("arguments that differ between two calls only in their class")
            assert isinstance(captured.state, Guarded)
            if saved := as_saved(captured.state):
                yield prepared_from(
                    replace(captured, state=saved), compiled.function, (arguments, state), described, plan
                )


def _write_variant(prepared: Prepared, folder: str, modules: ModuleWriter, members: dict[str, bytes]) -> Any:
    trace, writer, plan = prepared.trace, TraceWriter(), prepared.plan()
    assert isinstance(plan, FusedPlan)
    encoded = writer.trace(trace)
    with trace.symbols.with_hints(None):
        _prepare_backwards(plan)
        for variants in plan.variants.values():
            variants.anticipate()
    members[f"{folder}backwards.json"] = _json(writer.variants(trace, plan.variants))
    members[f"{folder}trace.json"] = _json({"symbols": write_symbols(trace.symbols), **writer.tables(), **encoded})
    members |= {f"{folder}steps/{key}": entry for key, entry in plan.cache.used.items()}
    sources = [*dict.fromkeys(_kernels(plan))]
    with contextlib.suppress(CompilerMissing):
        for source in sources:  # each by itself: a library of the cache may hold another program's kernels too
            compiler.build(source, is_portable=True)
    for source in sources:
        name = f"kernels/{compiler.portable_name(source)}"
        members[f"{name}.c"] = source.encode()
        with contextlib.suppress(CompilerMissing):  # then whoever loads it builds the kernel, or runs on ATen
            members[f"{name}.so"] = compiler.binary(source)
    return {
        "folder": folder,
        "arguments": prepared.arguments,
        "results": structures.encode_results(prepared.results),
        "modes": Encoder().item(prepared.modes),
        "state": prepared.state and modules.state(cast(SavedState, prepared.state)),
        "first": prepared.first,
        "places": [*prepared.places.items()],
        "partitioner": next(name for name, known in _PARTITIONERS.items() if known is plan.partitioner),
        **({"memory_budget": plan.budget} if isinstance(plan, BudgetedPlan) else {}),
        **({"answers": asdict(prepared.answers)} if prepared.answers else {}),
        "operators": sorted(name for name in writer.operators if not name.startswith("prim.")),
    }


def _kernels(plan: FusedPlan) -> Iterator[str]:
    cached = (Program.decoded(json.loads(entry)["program"], plan.trace.symbols) for entry in plan.cache.used.values())
    for body in (body for program in (*cached, *plan.programs) for body in program.with_bodies):
        yield from backends.stored_sources(body.parts)
    for nested in plan.nested:
        yield from _kernels(nested)


def _json(data: Any) -> bytes:
    return json.dumps(data, allow_nan=False, separators=(",", ":")).encode()


def read(file: archive.File, *, trust: bool = False) -> SavedProgram:
    loaded = SavedProgram()
    with torch.inference_mode(False), archive.reading(file, trust) as (manifest, members, storages):
        for name, data in members.items():
            if name.startswith("kernels/") and name.endswith(".so"):
                compiler.supply(name.removeprefix("kernels/").removesuffix(".so"), data)
        modules = ModuleReader(loaded, manifest, storages)
        prepared = [_read_variant(record, modules, members) for record in manifest["variants"]]
        if manifest["environment"] == environment():  # its programs are of use, and can link while the tensors load
            _prepare_backwards(prepared[0].plan())
    modules.move_to_devices()
    keywords = [structures.keywords_of(variant.arguments) for variant in prepared]
    wording = ("The saved program", _REMEDY)
    program = Fixed(prepared, manifest["dynamic"], structures.describe_arguments, keywords, *wording)
    vars(loaded)["program"] = program  # even if the model read an attribute of that name
    return loaded


def _prepare_backwards(plan: Plan) -> None:
    for region, backward in plan.trace.backwards.items():
        plan.final(region, backward.tangents, {*region.exits})


def _read_variant(record: Mapping[str, Any], modules: ModuleReader, members: Mapping[str, bytes]) -> Prepared:
    for name in record["operators"]:
        try:
            torch_compat.operator_named(name)
        except AttributeError:
            raise Unsupported(f"The saved program calls {name}. Import what defines that, before loading.") from None
    data, others = json.loads(members[f"{record['folder']}trace.json"]), members[f"{record['folder']}backwards.json"]
    reader = TraceReader(read_symbols(data["symbols"]), data)
    trace, prefix = reader.trace(data), f"{record['folder']}steps/"
    variants = reader.variants(trace, functools.cache(lambda: json.loads(others)))
    programs = {name.removeprefix(prefix): entry for name, entry in members.items() if name.startswith(prefix)}
    partitioner, modes = _PARTITIONERS[record["partitioner"]], Decoder(Scope()).item(record["modes"])

    def plan() -> FusedPlan:
        if budget := record.get("memory_budget"):
            return BudgetedPlan(trace, budget, variants=variants, partitioner=partitioner, dtype=modes[0])
        return FusedPlan(trace, variants, None, programs, partitioner, modes[0])

    return Prepared(
        record["arguments"],
        modes,
        record["state"] and modules.state(record["state"]),
        record["first"],
        {position: tuple(place) for position, place in record["places"]},
        trace,
        structures.decode_results(record["results"]),
        functools.cache(plan),
        Answers(**record["answers"]) if "answers" in record else None,
    )
