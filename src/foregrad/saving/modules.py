"""The modules and tensors around a function, and the skeleton that stands for them once loaded."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.capture.inputs import unsupported_kind
from foregrad.capture.subclasses import is_wrapper
from foregrad.device_types import device_type
from foregrad.errors import ForegradError
from foregrad.ir.sizes import Scope
from foregrad.ir.types import TensorType
from foregrad.saving.archive import STORAGES
from foregrad.saving.state import SavedState
from foregrad.serial import Decoder, Encoder, NotSerializable
from foregrad.state.places import ITEM, Place
from foregrad.tensor_types import to_torch_dtype, type_of

_TABLES = ("parameters", "buffers", "attributes")
_HOOKS_LEFT_OUT = "A parameter's hooks are not saved. Register them again after loading."
_ANY_MODULES = frozenset(vars(nn.Module()))


class Skeleton(nn.Module):
    _fixed: frozenset[str] = frozenset()
    _assigned: frozenset[str] = frozenset()  # by the program

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed or (name in self._assigned and not isinstance(value, Tensor | None)):
            raise ForegradError(
                f"The saved program has the value that {name!r} had when it was saved, and cannot take another. "
                "Set it in the source model and save that, or keep it in a buffer."
            )
        super().__setattr__(name, value)


class ModuleWriter:
    def __init__(self, root: nn.Module | None, states: Sequence[SavedState], with_tensors: bool = True) -> None:
        """Modules and tensors that the root does not hold are given to it, as `module0` or `tensor0` and so on."""
        self.with_tensors = with_tensors
        self.modules: list[dict[str, Any]] = []
        self.tensors: list[dict[str, Any]] = []
        self.storages: list[Tensor] = []
        self.numbers: dict[Any, int] = {}  # of modules, tensors and storages, by identity
        self.tables: dict[int, tuple[int, str]] = {}  # the module and the kind of each, by identity
        self.loose: dict[Any, list[Any]] = {}
        self.read = {id(place.get()) for state in states for place in state.sources}
        self.assigned = {place.identity for state in states for place, _ in state.assigned}
        self.root, self.keeps_keys = root or nn.Module(), root is not None
        self._module(self.root)
        tables = (torch_compat.tensor_tables(module)[0] for module in self.root.modules())
        self.homes = {id(table[name]): Place(ITEM, table, name) for table in tables for name in table}  # of parameters
        reached = {id(module): module for state in states for module, _ in state.flags}
        inner = {id(child) for module in reached.values() for child in module.children()}
        others = [other for key, other in reached.items() if key not in inner and key not in self.numbers]
        self.modules[0]["children"] |= {f"module{count}": self._module(other) for count, other in enumerate(others)}

    def state(self, state: SavedState) -> dict[str, Any]:
        vacant = [self._slot(place) for place in state.vacant if place.identity in self.assigned]
        fixed = [(module, name) for module, name in state.fixed if not self._may_be_set(module, name)]
        return {
            "modules": [[self._module(module), flag] for module, flag in state.flags],
            "reads": [self._slot(slot, state.names.get(position)) for position, slot in enumerate(state.sources)],
            "assigns": [[self._slot(slot), held] for slot, held in state.assigned],
            "fixed": [[self._module(module), name] for module, name in fixed],
            **({"vacant": vacant} if vacant else {}),
            **({"reads_gradients": True} if state.reads_gradients else {}),
        }

    def _may_be_set(self, module: nn.Module, name: str) -> bool:
        places = (Place(ITEM, table, name) for table in torch_compat.tensor_tables(module))
        return name in _ANY_MODULES or any(place.identity in self.assigned for place in places)

    def _module(self, module: nn.Module) -> int:
        if id(module) not in self.numbers:
            number = self.numbers[id(module)] = len(self.modules)
            record: dict[str, Any] = {"training": module.training}
            self.modules.append(record)
            for kind, table in zip(_TABLES, torch_compat.tensor_tables(module), strict=True):
                self.tables[id(table)] = number, kind
                record[kind] = {} if kind == "attributes" else {name: self._tensor(t) for name, t in table.items()}
            record["transient"] = sorted(torch_compat.transient_buffers(module))
            children = torch_compat.child_table(module).items()
            record["children"] = {name: self._module(child) for name, child in children if child is not None}
        return self.numbers[id(module)]

    def _slot(self, slot: Place, name: str | None = None) -> list[Any]:
        held = slot.get()
        held = held if isinstance(held, Tensor) else None
        place: list[Any]
        if held is not None and id(slot.holder) not in self.tables and slot.identity not in self.assigned:
            slot = self.homes.get(id(held), slot)
        if id(slot.holder) in self.tables:
            place = [*self.tables[id(slot.holder)], slot.key]
        else:
            kind = "parameters" if held is not None and held.requires_grad else "buffers"
            identity = id(held) if slot.key == "" else slot.identity  # that key is for one whose place is unknown
            place = self.loose.setdefault(name or identity, [0, kind, name or f"tensor{len(self.loose)}"])
            if self.keeps_keys and kind == "buffers":  # the module's own `state_dict` did not have it
                self.modules[0]["transient"] = sorted({*self.modules[0]["transient"], place[2]})
        self.modules[place[0]][place[1]][place[2]] = self._tensor(held)
        return place

    def _tensor(self, tensor: Tensor | None) -> int | None:
        if tensor is None or not self.with_tensors:
            return None
        if id(tensor) not in self.numbers:
            if kind := "a tensor subclass" if is_wrapper(tensor) else unsupported_kind(tensor):
                raise NotSerializable(kind)
            if not tensor.is_leaf and id(tensor) in self.read:
                raise NotSerializable("a tensor with a history, computed outside the function")
            if any(torch_compat.hooks_of(tensor)):
                warnings.warn(_HOOKS_LEFT_OUT, stacklevel=2)
            key = "storage", torch_compat.storage_id(tensor)
            if key not in self.numbers:
                self.numbers[key] = len(self.storages)
                self.storages.append(
                    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                )
            self.numbers[id(tensor)] = len(self.tensors)
            has_grad_dtype = tensor.is_leaf and tensor.grad_dtype is not tensor.dtype
            self.tensors.append(
                {
                    "type": Encoder().type(type_of(tensor)),
                    "storage": self.numbers[key],
                    "offset": tensor.storage_offset(),
                    "requires_grad": tensor.requires_grad and tensor.is_leaf,
                    **({"grad_dtype": Encoder().item(tensor.grad_dtype)} if has_grad_dtype else {}),
                }
            )
        return self.numbers[id(tensor)]


class ModuleReader:
    def __init__(self, root: Skeleton, manifest: Mapping[str, Any], storages: dict[str, Tensor]) -> None:
        records = manifest["modules"]
        self.modules = [root, *(Skeleton() for _ in records[1:])]
        parameters = {number for record in records for number in record["parameters"].values()}
        self.types = [Decoder(Scope()).type(record["type"]) for record in manifest["tensors"]]
        tensors = self.tensors = [
            _tensor(record, type, storages[f"{STORAGES}{record['storage']}"], number in parameters)
            for number, (record, type) in enumerate(zip(manifest["tensors"], self.types, strict=True))
        ]
        for module, record in zip(self.modules, records, strict=True):
            module.training = record["training"]
            for kind, table in zip(_TABLES, torch_compat.tensor_tables(module), strict=True):
                table |= {name: None if number is None else tensors[number] for name, number in record[kind].items()}
            torch_compat.transient_buffers(module).update(record["transient"])
            torch_compat.child_table(module).update({name: self.modules[n] for name, n in record["children"].items()})

    def move_to_devices(self) -> None:
        moved: dict[int, torch.UntypedStorage] = {}
        for tensor, type in zip(self.tensors, self.types, strict=True):
            if not device_type(type).is_host:
                if (key := torch_compat.storage_id(tensor)) not in moved:
                    moved[key] = tensor.untyped_storage().to(device=torch.device(type.device))
                blank = tensor.new_empty(0, device=type.device)
                tensor.data = blank.set_(moved[key], tensor.storage_offset(), type.shape, type.strides)

    def state(self, data: Mapping[str, Any]) -> SavedState:
        flags = [(self.modules[number], flag) for number, flag in data["modules"]]
        assigned = [(self._slot(*place), held) for place, held in data["assigns"]]
        fixed = [(self.modules[number], name) for number, name in data.get("fixed", ())]
        for module, name in fixed:
            module._fixed |= {name}
        for (number, _, name), _ in data["assigns"]:
            self.modules[number]._assigned |= {name}
        sources = [self._slot(*place) for place in data["reads"]]
        vacant = [self._slot(*place) for place in data.get("vacant", ())]
        return SavedState(
            flags, sources, assigned, fixed, data.get("reads_gradients", False), None, vacant, self.modules[0]
        )

    def _slot(self, module: int, kind: str, name: str) -> Place:
        return Place(ITEM, torch_compat.tensor_tables(self.modules[module])[_TABLES.index(kind)], name)


def _tensor(record: Mapping[str, Any], type: TensorType, storage: Tensor, is_parameter: bool) -> Tensor:
    if type.numel and (record["offset"] + type.extent) * type.dtype.itemsize > len(storage):
        raise ValueError("a tensor does not fit its storage")
    tensor = storage.new_empty(0, dtype=to_torch_dtype(type.dtype))
    tensor.set_(storage.untyped_storage(), record["offset"], type.shape, type.strides)
    requires_grad = record["requires_grad"]
    tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    if "grad_dtype" in record:
        tensor.grad_dtype = Decoder(Scope()).item(record["grad_dtype"])
    return tensor
