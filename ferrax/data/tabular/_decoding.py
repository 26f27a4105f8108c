"""Choosing the text encoding of a table."""

import math

import charset_normalizer

# In a tie, the earlier one wins. "utf_16" and "utf_32" match only with a byte-order mark.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]
_SAMPLE_BYTES = 4096


def detect_encoding(content: bytes) -> str | None:
    """The name of a supported encoding that decodes all of `content`, or None."""
    # The library scores text as prose, and would reject a table that is dense with delimiters or
    # currency signs, so the threshold is off. A cell that names a charset declares nothing.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    names = [name for match in matches for name in match.could_be_from_charset]
    # For the same reason `matches.best()` misreads tables, such as "a,b\n£5,£7\n" in UTF-8.
    scores = {name: _ascii_score(content, name) for name in _ENCODINGS if name in names}
    best = max(scores, key=scores.__getitem__, default=None)
    # Almost any even number of bytes decodes as UTF-16, but then has no ASCII at all.
    return None if best in ("utf_16_le", "utf_16_be") and scores[best] <= 0 else best


def _ascii_score(content: bytes, encoding: str) -> float:
    """How much the decoded start is like a table, whose delimiters and line breaks are ASCII."""
    text = content[:_SAMPLE_BYTES].decode(encoding, "ignore")
    printable = sum(" " <= c <= "~" or c in "\t\r\n" for c in text)
    return (printable - text.count("\0")) / max(len(text), 1)
