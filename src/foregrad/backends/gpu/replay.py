"""Decides, on each call of a program, whether to replay one of its recordings, to make another, or to run it as usual.

A forward lends its saved tensors and a backward pins them, so neither copies those. Every choice here affects only
speed and memory: `Recording.is_free` and the addresses are what keep a replay right.
"""

import dataclasses
import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from foregrad import torch_compat
from foregrad.backends.gpu.graph_capture import Recorder, recorder_for
from foregrad.backends.gpu.recording import LENT, Recording, addresses_of, by_storage
from foregrad.backends.program import Executable, Program
from foregrad.capture.operators import facts_of
from foregrad.device_types import is_capturing
from foregrad.ir.sizes import Values
from foregrad.torch_compat.streams import SEEDED_BY_FORWARD

log = logging.getLogger(__name__)

MAX_CAPTURES = 64  # of one program. Layers that share a program need one each
MAX_ALIKE = 4  # recordings for the same inputs, of which one must be free
MAX_CLONES = 4  # if no more outputs than this are still held, cloning them is better than another recording
MAX_LOSSES = 3  # an input whose memory has vanished this often is copied from then on
_lock = threading.RLock()  # a capture changes the generator, and a replay is several calls that belong together


def link_replaying(program: Program) -> Executable:
    run = link_beside_replays(program)
    names = [name for each in program.with_bodies for name, _ in each.operators.values()]
    has_kernels = any(part["kernels"] for each in program.with_bodies for part in each.parts.values())
    if not (program.is_replayable and (names or has_kernels)):
        return run
    facts = [facts_of(torch_compat.operator_named(name)) for name in names]
    # A replay would not print, and a copy of an input lacks the memory around it.
    if any(fact.has_effects or fact.packet.startswith("aten.as_strided") for fact in facts):
        return run
    return Replayer(run, program.overwritten, any(fact.may_use_rng for fact in facts))


def link_beside_replays(program: Program) -> Executable:
    """For a backward whose forward may have been replayed."""
    seeded = {name: op for name, (op, _) in program.operators.items() if op in SEEDED_BY_FORWARD}
    constants = {name: functools.partial(_with_seed_in_reach, op) for name, op in seeded.items()}
    operators = {name: operator for name, operator in program.operators.items() if name not in seeded}
    return dataclasses.replace(program, operators=operators, constants={**program.constants, **constants}).link()


def _with_seed_in_reach(op: str, *args: Any, **kwargs: Any) -> Any:
    """Attention keeps its seed on the GPU only under capture. Otherwise its backward reads it through a raw pointer."""
    rate, seed = SEEDED_BY_FORWARD[op]
    if args[rate] and not is_capturing():
        args = *args[:seed], args[seed].cpu(), args[seed + 1].cpu(), *args[seed + 2 :]
    return torch_compat.callable_for(op, args)(*args, **kwargs)


class Replayer:
    def __init__(self, run: Executable, overwritten: Collection[int], uses_rng: bool) -> None:
        self.run, self.overwritten, self.uses_rng = run, overwritten, uses_rng
        self.recorder: Recorder | None = None
        self.recordings: list[Recording] = []
        self.captures_left = MAX_CAPTURES
        # Libraries set themselves up in a thread's first call, in ways that cannot be captured.
        self.warm = threading.local()
        self.seen = weakref.WeakValueDictionary[int, UntypedStorage]()  # earlier inputs, by address
        self.last_outputs: list[tuple[Callable[[], UntypedStorage | None], list[int]]] = []
        self.cloned: set[int] = set()
        self.losses = Counter[int]()

    def __call__(self, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        recorder = self.recorder = self.recorder or recorder_for(inputs)
        if not (recorder and (self.recordings or self.captures_left) and (context := recorder.context())):
            return self.run(inputs, sizes)
        with _lock:
            addresses = addresses_of(inputs)
            alike = [recording for recording in self.recordings if recording.fits(context, addresses)]
            for recording in alike:
                if recording.is_free() and not self._copies_needlessly(recording, addresses):
                    return self._replay(recorder, recording, inputs)
            if not self.captures_left:
                return self.run(inputs, sizes)
            is_warm = context in vars(self.warm).setdefault("contexts", set())
            made = self._record(recorder, inputs, addresses, alike) if is_warm and recorder.may_capture() else None
            self.seen.update((at, tensor.untyped_storage()) for at, tensor in zip(addresses, inputs, strict=True) if at)
            if made:
                return self._replay(recorder, made, inputs)
            outputs = self.run(inputs, sizes) if is_warm else self._warm_up(inputs, sizes)
            self.warm.contexts.add(context)
            return outputs

    def _replay(self, recorder: Recorder, recording: Recording, inputs: list[Tensor]) -> list[Tensor]:
        if self.uses_rng:
            recorder.wait_for_rng_ops()
        if recording.readers:
            readers, recording.readers = recording.readers, set()
            recorder.wait_for(readers)
        return recording.replay(inputs, {})

    def _warm_up(self, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        """Notes the outputs, to see in the next call which of them the user keeps."""
        given = [weakref.ref(inputs[sharers[0]].untyped_storage()) for sharers in by_storage(inputs).values()]
        outputs = self.run(inputs, sizes)
        if any(tensor is not None and tensor.layout != torch.strided for tensor in outputs):
            self._give_up("it makes a sparse tensor")
            return outputs
        borrowed = {id(reference()) for reference in given}
        storages = [(outputs[sharers[0]].untyped_storage(), sharers) for sharers in by_storage(outputs).values()]
        self.last_outputs = [(weakref.ref(storage), at) for storage, at in storages if id(storage) not in borrowed]
        return outputs

    def _copies_needlessly(self, recording: Recording, addresses: list[int]) -> bool:
        """As does a backward that was recorded before its forward was."""
        return self.captures_left > 0 and any(
            addresses[position] in LENT and self.losses[position] < MAX_LOSSES for position in recording.copied
        )

    def _record(
        self, recorder: Recorder, inputs: list[Tensor], addresses: list[int], alike: list[Recording]
    ) -> Recording | None:
        self._prune(alike, addresses)
        pairs = enumerate(zip(inputs, addresses, strict=True))
        copied = [at for at, (tensor, address) in pairs if address and not self._stays(recorder, tensor, at)]
        if sum(old in self.recordings for old in alike) >= MAX_ALIKE or not set(copied).isdisjoint(self.overwritten):
            return None
        self.captures_left -= 1
        for is_last_try in (False, True):
            try:
                self.recordings.append(Recording(recorder, self.run, inputs, copied, self.cloned, self.uses_rng))
                return self.recordings[-1]
            except Exception as error:  # if the fault is not the capture's, the usual run will raise it again
                if is_last_try or not isinstance(error, torch.OutOfMemoryError):
                    self._give_up(str(error.__context__ or error).partition("\n")[0])
                    break
            torch.cuda.empty_cache()  # during a capture the allocator cannot do that itself
        return None

    def _stays(self, recorder: Recorder, tensor: Tensor, position: int) -> bool:
        """Whether later calls are likely to find the input at this address."""
        if tensor.device != recorder.device or self.losses[position] >= MAX_LOSSES:
            return False
        address = tensor.data_ptr()
        return isinstance(tensor, Parameter) or address in LENT or self.seen.get(address) is tensor.untyped_storage()

    def _prune(self, alike: list[Recording], addresses: list[int]) -> None:
        """Drops the recordings that the next one should replace, and learns from them."""
        self._clone_if_few([sharers for reference, sharers in self.last_outputs if reference() is not None])
        self.last_outputs = []
        lost = {recording: recording.lost() for recording in self.recordings}
        self.losses.update({position for positions in lost.values() for position in positions})
        replaced = [old for old in alike if self._clone_if_few(old.held()) or self._copies_needlessly(old, addresses)]
        self.recordings = [old for old in self.recordings if not lost[old] and old not in replaced]

    def _clone_if_few(self, held: Collection[Iterable[int]]) -> bool:
        if is_few := 0 < len(held) <= MAX_CLONES:
            self.cloned.update(*held)
        return is_few

    def _give_up(self, reason: str) -> None:
        self.recordings, self.captures_left = [], 0
        log.warning("A program cannot be captured as a CUDA graph, and runs without one: %s", reason)
