"""The plan for a function that returns both a loss and its logits. See capture/handover.py."""

import functools
from typing import Any

from foregrad.capture.backward import Types
from foregrad.capture.handover import with_handover
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace
from foregrad.capture.variants import variants_of
from foregrad.passes.logits.region import will_make_logits
from foregrad.plans.plan import Final, FusedPlan


class HandoverPlan(FusedPlan):
    """Any other backward computes the logits again, and wastes what the forward has done for this one. So once one has
    run, later calls take the `plain` plan."""

    is_in_vain = False

    def __init__(self, joined: Trace, trace: Trace, **settings: Any) -> None:
        super().__init__(joined, variants_of(trace), **settings)
        self.plain = functools.cache(lambda: FusedPlan(trace, self.variants, **settings))

    def final(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        if self.is_joined(region, tangents):
            return self._compiled_final(region, self.trace.backwards[region], tangents)
        self.is_in_vain = True
        return super().final(region, tangents, wanted)


def plan_with_handover(trace: Trace, **settings: Any) -> FusedPlan:
    """If the trace has a use for one."""
    sizes = {node.output.type.numel for node in trace.forward.nodes if will_make_logits(node)}
    joined = with_handover(trace, sizes) if sizes else None
    return HandoverPlan(joined, trace, **settings) if joined else FusedPlan(trace, **settings)
