"""A spreadsheet's accounting formats, which write -8 as (8) or 8-, and 0 as a dash."""

import re

_START, _END = r'(?<![^\s,;|"])', r'(?![^\s,;|"])'
_BRACKETED = re.compile(rf"{_START}\((\d[\d.,\u00a0\u202f]*)\){_END}")
# A comma belongs to the number only in quotes, or where something else separates the cells.
_TRAILING = re.compile(
    rf'(?:(?<=[";\t]) *(\d[\d.,]*)-(?= *(?:[";\t]|$))|^ *(\d[\d.,]*)-(?= *[;\t])'
    rf"|{_START}(\d[\d.]*)-{_END})",
    re.MULTILINE,
)
_DASH = re.compile(rf"{_START}-{_END}")
_PADDED = re.compile(r'" *(-?\d[\d.,]*) *"')


def with_minus_signs(text: str) -> str:
    """Every line and cell keeps its place."""
    if not re.search(r"[-)](?<=\d.)", text):
        return text
    text, bracketed = _BRACKETED.subn(r"-\1", text)
    text, trailing = _TRAILING.subn(r"-\1\2\3", text)
    if bracketed + trailing < 2:  # One alone may number a title, and says nothing of the dashes.
        return text
    return _PADDED.sub(r'"\1"', _DASH.sub("0", text))
