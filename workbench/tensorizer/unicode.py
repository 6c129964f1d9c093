"""Classes of characters, as the Hub's tokenizers see them.

Python, the Hub's regular expressions and its grapheme splitter each follow their own version of Unicode. So the classes
that grow with each version are found by running the Hub's own code over the characters.
"""

import functools
import struct
from collections.abc import Sequence

import regex
from tokenizers import Regex, normalizers

_ASSIGNED_PLANES = (range(1, 0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000))


@functools.cache
def characters() -> str:
    """Every character of the planes that hold any, but for NUL and the private planes."""
    return "".join(chr(code) for plane in _ASSIGNED_PLANES for code in plane)


@functools.cache
def matching(members: str) -> frozenset[int]:
    r"""What the class `[members]`, such as `\p{L}`, matches in a pattern of the Hub's."""
    return frozenset(map(ord, normalizers.Replace(Regex(f"[^{members}]+"), "").normalize_str(characters())))


@functools.cache
def grapheme_kinds() -> dict[int, str]:
    """Each character's part in the rules of UAX 29. One that is not listed has none."""
    found = {
        kind: regex.findall(rf"\p{{GCB={kind}}}", "\0" + characters())
        for kind in ("Control", "CR", "LF", "L", "V", "T", "LV", "LVT")
    }
    # A normaliser replaces a grapheme of under six bytes whole, and so shows where it takes one to start and end.
    others = regex.sub(r"[\x00-\x7f\p{Unified_Ideograph}\p{Co}\uac00-\ud7a3\U00020000-\U0003ffff]+", "", characters())
    kept = set(_with_one_rule("a").normalize_str("".join(f"a{other}\n" for other in others)))
    marks = [other for other in others if other not in kept]
    found["SpacingMark"] = marks
    found["Extend"] = _joining(marks, "\u00a9{}\u200d", "\u2122")
    found["Bridge"] = _joining(marks, "\u0916\u094d{}", "\u0915")  # an Extend that may stand inside a conjunct
    found["Linker"] = _joining(marks, "\u0916{}", "\u0915")
    found["ZWJ"] = ["\u200d"]
    found["Consonant"] = _joining(others, "{}\u094d", "\u0915")
    found["Pictograph"] = _joining(others, "{}\u200d", "\u2122")
    found["Prepend"] = _joining(others, "{}", "a")
    return {ord(member): kind for kind, members in found.items() for member in members}


def _joining(candidates: Sequence[str], context: str, letter: str) -> list[str]:
    """Those after which, in their `context`, `letter` does not start a grapheme, and so does not swallow an accent."""
    lines = "\n".join(f"{context.format(candidate)}{letter}\u0301" for candidate in candidates)
    results = _with_one_rule(letter).normalize_str(lines).split("\n")
    return [candidate for candidate, line in zip(candidates, results, strict=True) if line.endswith("\u0301")]


def _with_one_rule(letter: str) -> normalizers.Normalizer:
    """A normaliser that replaces `letter` with `b`. `normalizer.read_rules` explains the layout of its map."""
    source = letter.encode()
    units = [0] * 256 * (len(source) + 2)
    units[0] = 256 << 10
    for depth, byte in enumerate(source, 1):  # each node's children have a block of 256 units to themselves
        node = 256 * depth ^ byte
        units[node] = (node ^ 256 * (depth + 1)) << 10 | (depth == len(source)) << 8 | byte
    units[-256] = 1 << 31
    return normalizers.Precompiled(struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + b"b\0")
