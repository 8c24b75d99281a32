"""Compares a compiled step with eager's: outputs, gradients, and the memory that they write."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.inspect.dry_run import DryRun, Snapshot, whole_storage
from foregrad.inspect.float64_run import Expected, Float64Run, Verdict, judge
from foregrad.torch_compat.detours import detoured


class Comparison:
    def __init__(self, dry_run: DryRun, eager: Callable[..., Any]) -> None:
        self.dry_run, in_float64 = dry_run, Float64Run(dry_run.protect)

        def kept(tensor: torch.Tensor) -> Expected:
            return Expected(*(result.detach().clone() for result in in_float64.expected(tensor)))

        with dry_run.undone():
            with detoured({}), in_float64:
                outputs, gradients = dry_run.run(eager)
            self.outputs = {name: kept(tensor) for name, tensor in outputs.items()}
            self.gradients = {leaf: kept(gradient) for leaf, gradient in gradients.items() if gradient is not None}
            self.written = {shot: kept(_elements(shot)) for shot in dry_run.snapshots.values() if shot.has_changed}

    def verdicts(self, compiled: Callable[..., Any]) -> dict[str, Verdict | str]:
        """For each thing that was compared. Text says how it differs."""
        with self.dry_run.undone():
            found = dict[str, Verdict | str]()
            for name, verdict in self._judged(compiled):
                found[f"{name} ({len(found)})" if name in found else name] = verdict
            return found

    def _judged(self, compiled: Callable[..., Any]) -> Iterator[tuple[str, Verdict | str]]:
        (outputs, gradients), name_of = self.dry_run.run(compiled), self.dry_run.name_of
        if len(outputs) != len(self.outputs):
            yield "the result", f"has {len(outputs)} parts, where eager's has {len(self.outputs)}"
        for (name, expected), got in zip(self.outputs.items(), outputs.values(), strict=False):
            yield name, judge(got, expected)
        for leaf in dict.fromkeys([*self.gradients, *gradients]):
            name, gradient = f"the gradient of {name_of(leaf)}", gradients.get(leaf)
            if gradient is not None and leaf in self.gradients:
                yield name, judge(gradient, self.gradients[leaf])
            elif (gradient is not None or leaf in self.gradients) and self._is_callers(leaf):
                yield name, "is None in only one of the two"
        for snapshot in self.dry_run.snapshots.values():
            name = f"what is written to {name_of(snapshot.tensor)}"
            if snapshot in self.written:
                yield name, judge(_elements(snapshot), self.written[snapshot])
            elif snapshot.has_changed:
                yield name, "is not written by eager"

    def _is_callers(self, leaf: torch.Tensor) -> bool:
        """The function may make leaves of its own, which are others in each run."""
        snapshot = self.dry_run.snapshots.get(torch_compat.storage_id(leaf))
        return leaf in self.dry_run.names or bool(snapshot and snapshot.tensor is leaf and snapshot.had_history)


def _elements(snapshot: Snapshot) -> torch.Tensor:
    return whole_storage(snapshot.alias, snapshot.alias.dtype)
