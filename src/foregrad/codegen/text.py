"""What the renderers share: a kernel's parameters, and indentation."""

from collections.abc import Callable, Iterable, Mapping

from foregrad.codegen.fuse import Kernel
from foregrad.codegen.nest import Access
from foregrad.ir.graph import Value
from foregrad.ir.sizes import Formula, Size
from foregrad.ir.types import DType


def block(header: str, body: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in body), closing]


class Parameters:
    """The caller adds offsets and evaluates formulas, so that kernels which differ only in them are one kernel."""

    def __init__(self, kernel: Kernel, in_place: Mapping[Value, Value], element_type: Callable[[DType], str]) -> None:
        """`in_place` gives the input whose memory a stored buffer takes over."""
        # Each is read through the pointer of what replaces it, so that `restrict` is true.
        self.overwritten = {in_place[buffer]: buffer for buffer in kernel.stored if buffer in in_place}
        self.element_type = element_type
        self.pointers: dict[tuple[Value, int, str], tuple[str, str]] = {}  # a name and a type for each
        self.numbers: dict[Formula, tuple[str, str]] = {}

    def pointer(self, access: Access, qualifier: str) -> str:
        if access.buffer in self.overwritten:
            access, qualifier = access._replace(buffer=self.overwritten[access.buffer]), ""
        assert access.buffer
        type = qualifier + self.element_type(access.dtype)
        key = access.buffer, access.offset * access.dtype.itemsize, type
        return self.pointers.setdefault(key, (f"{'in' if qualifier else 'out'}{len(self.pointers)}", type))[0]

    def number(self, number: Size) -> str:
        if not isinstance(number, Formula):
            return str(number)
        return self.numbers.setdefault(number, (f"p{len(self.numbers)}", "f64" if number.kind is float else "i64"))[0]
