"""The listings in docs/architecture.md are what the compiler makes of the function that it follows."""

import re
from pathlib import Path

import pytest
from oracle import compiled_graphs, compiled_variants

from foregrad import pipeline
from foregrad.backends.cpu import kernels
from foregrad.backends.cpu.library.instructions import matrix_instruction
from foregrad.ir.printer import print_graph

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
AVX2_BYTES = 32


def code_of(text):
    return "\n".join(line.strip() for line in text.splitlines() if not line.strip().startswith("#"))


@pytest.mark.cpu_only
def test_the_listings_are_real():
    with compiled_variants() as variants, compiled_graphs() as schedules:
        exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    trace, kernel = variants[0].made_from[1].trace, schedules[0].calls[-1]
    graphs = [trace.forward, *(backward.graph for backward in trace.backwards.values()), *(s.graph for s in schedules)]
    stages = [
        *map(print_graph, graphs),
        str(next(kernels.passes(kernel, AVX2_BYTES, {}))),
        kernels.generate(kernel, AVX2_BYTES, {}).source,
        "\n".join(pipeline.program_of(schedules[0].graph, {}, hidden=1).lines),
    ]
    listings = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    if not matrix_instruction().beats_aten:  # the matmul is then called in ATen
        del listings[-1], stages[-1]
    for listing, stage in zip(listings, stages, strict=True):
        assert code_of(listing) in code_of(stage)
