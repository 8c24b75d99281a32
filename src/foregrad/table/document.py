"""Reads YAML within limits, and keeps the line that each piece is on. Every scalar stays text, so `no` is no bool."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from foregrad.errors import TableError

MAX_BYTES, MAX_DEPTH = 4 * 2**20, 16
MAX_ITEMS = 200_000  # with each alias counted as all that it stands for


class Text(str):
    line: int
    is_block = False  # written after '|', so that its lines are those of the file below `line`


class Items(list[Any]):
    line: int


class Fields(dict[Text, Any]):
    line: int
    end: int  # the line after it


class Located(TableError):
    """An error that knows its line, and not yet its file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise Located(1, f"the table is larger than the limit of {MAX_BYTES >> 20} MiB. Split it")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Located(line, f"not valid YAML: {error.reason}. Save the file as UTF-8") from None


def parse(text: str) -> Any:
    """Nested `Text`, `Items` and `Fields`, or None for an empty file."""
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # many times as fast, but it needs libyaml
    try:
        return _Reader(yaml.parse(text, loader)).document()
    except yaml.MarkedYAMLError as error:
        is_key = "simple key" in (error.context or "")  # then the problem is seen only on a later line
        mark = error.context_mark if is_key else error.problem_mark
        remedy = "Indent with spaces, put one after ':', and quote a value that has ': ' in it or starts with * or ["
        problem = f"not valid YAML: {error.problem} {error.context or ''}".strip()
        line = min(mark.line, text.rstrip().count("\n")) + 1 if mark else 1  # the end is after the last line
        written = text.split("\n")[line - 1]
        if written.startswith("```"):
            remedy = "Remove the Markdown fence, ```, around the table"
        elif "\t" in written:
            remedy = "The line has a tab. Indent with spaces"
        raise Located(line, f"{problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.partition(chr(error.character))[0].count("\n") + 1
        problem = f"not valid YAML: it has the control character U+{error.character:04X}"
        raise Located(line, f"{problem}. Remove it. Save the file as UTF-8") from None
    except (ValueError, OverflowError):  # from chr(), without libyaml
        line = text.partition("\\U")[0].count("\n") + 1
        raise Located(line, "not valid YAML: an escape names no character. Use single quotes") from None


class _Reader:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events, self.count = events, 0
        self.anchors: dict[str, tuple[Any, int]] = {}  # with how many items each has

    def document(self) -> Any:
        roots = (self.item(next(self.events), 0) for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        first, *others = [root for root in roots if root != ""] or [None]
        if others:
            raise Located(others[0].line, "a second YAML document starts here. Remove the '---' before it")
        return first

    def item(self, event: Any, depth: int) -> Any:
        line, before = event.start_mark.line + 1, self.count
        item: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise Located(line, f"*{event.anchor} names no finished anchor. Quote the value, if it is text")
            item, size = self.anchors[event.anchor or ""]
            self._spend(size, line)
            return item
        self._spend(1, line)
        if isinstance(event, yaml.ScalarEvent):
            if event.tag and event.tag.startswith("!"):  # or `!mask + x` would be read as `+ x`
                raise Located(line, f"YAML takes {event.tag!r} for a tag, and drops it. To negate a mask, write ~")
            item = Text(event.value)
            item.is_block = event.style == "|"
        elif depth == MAX_DEPTH:
            raise Located(line, f"nested deeper than the limit of {MAX_DEPTH} levels. An entry needs only three")
        else:
            item = Items()
            while not isinstance(following := next(self.events), yaml.CollectionEndEvent):
                item.append(self.item(following, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                item = _fields(item)
                item.end = following.end_mark.line + 1 + bool(event.flow_style)  # type: ignore[union-attr]
        item.line = line
        if event.anchor:
            self.anchors[event.anchor] = item, self.count - before
        return item

    def _spend(self, count: int, line: int) -> None:
        self.count += count
        if self.count > MAX_ITEMS:
            raise Located(line, f"the table has more than the limit of {MAX_ITEMS} items, aliases included. Split it")


def _fields(items: list[Any]) -> Fields:
    fields = Fields()
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, Text):
            raise Located(key.line, "a key must be plain text. Write 'key: value'")
        if key in fields:
            raise Located(
                key.line, f"the key {key!r} is given twice. Remove one, or start the next entry with '- func:'"
            )
        fields[key] = value
    if isinstance(merged := fields.get(Text("<<")), Fields):
        del fields[Text("<<")]
        fields.update({key: value for key, value in merged.items() if key not in fields})
    return fields
