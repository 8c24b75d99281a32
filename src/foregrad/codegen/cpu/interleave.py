"""Writes a walk along a row for several vectors at once, one statement at a time.

Each step of an exponential waits for the one before, and a processor cannot look far enough ahead to start on the next
vector. A sum still takes its terms in the same order, so no result changes.
"""

import re
from collections.abc import Sequence

MIN_ELEMENTS = 1 << 16  # in a kernel. Fewer do not repay the longer build
MAX_STATEMENTS = 256

_DECLARED = re.compile(r"^v\w+ (\w+) =", re.MULTILINE)
_WORD = re.compile(r"\w+")


def count_for(body: Sequence[str], row_vectors: int) -> int:
    return next((count for count in (4, 2) if count <= row_vectors and count * len(body) <= MAX_STATEMENTS), 1)


def interleaved(body: Sequence[str], index: str, count: int) -> list[str]:
    """For `count` whole vectors, from `index` on."""
    text = "\n".join(body)

    def copy(number: int) -> list[str]:
        words = {name: f"{name}_{number}" for name in _DECLARED.findall(text)}
        words |= {"n": "FG_LANES", index: f"({index} + {number} * FG_LANES)"}
        return _WORD.sub(lambda word: words.get(word[0], word[0]), text).splitlines()

    return [line for lines in zip(*map(copy, range(count)), strict=True) for line in lines]
