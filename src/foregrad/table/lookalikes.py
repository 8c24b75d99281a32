"""Characters that word processors and web pages put in place of plain ones. Whoever reads the table cannot see them."""

import unicodedata
from collections.abc import Callable

from foregrad.table.document import Located

# Beside those that Unicode's own normalization turns into ASCII, such as the no-break space.
_PLAIN = dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-") | {"\u00d7": "*", "\u00b7": "*", "\u00f7": "/"}
_PLAIN |= dict.fromkeys("\u2018\u2019", "'") | dict.fromkeys("\u201c\u201d", '"')
_PLAIN |= {
    "\u2192": "->",
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2260": "!=",
    "\uff1a": ": ",
    "\u00b2": "**2",
    "\u00b3": "**3",
}


def blamed(error: Located, text: str, read: Callable[[str], object]) -> Located:
    """An error that names such a character, if `read` gets past `error` with plain ones. Otherwise `error` itself."""
    plain = {sign: typed for sign in set(text) if not sign.isascii() and (typed := _plain(sign)) is not None}
    lines = enumerate((line.partition("#")[0] for line in text.splitlines()), 1)
    places = [(number, sign) for number, line in lines for sign in line if sign in plain] if plain else []
    if not places:
        return error
    try:
        read(text.translate(str.maketrans(plain)))
    except Located as other:
        if (other.line, str(other)) == (error.line, str(error)):
            return error
    line, sign = min(places, key=lambda place: (place[0] > error.line, abs(place[0] - error.line)))
    remedy = {"": "Delete it", " ": "Type a plain space in its place"}.get(
        plain[sign], f"Type {plain[sign]!r} in its place"
    )
    return Located(line, f"the line has a {unicodedata.name(sign).lower()} (U+{ord(sign):04X}). {remedy}")


def _plain(sign: str) -> str | None:
    if unicodedata.category(sign) == "Cf":  # has no width
        return ""
    return _PLAIN.get(sign) or (normal if (normal := unicodedata.normalize("NFKC", sign)).isascii() else None)
