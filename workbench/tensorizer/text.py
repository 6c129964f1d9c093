"""Text as code points, which the tokenizers work on.

A TorchScript string is bytes, and indexing or slicing one copies it whole. `extend` copies the whole list too, so the
tokenizers use `+=`. Either would make their time quadratic.
"""

from collections.abc import Iterable

import torch

from workbench.errors import BadArgument


def code_points(text: str) -> list[int]:
    units = [ord(unit) for unit in list(text)]  # iterating over the string itself indexes it
    if not torch.jit.is_scripting() or len(units) == 0 or max(units) < 0x80:
        return units
    codes: list[int] = []
    code, pending, sound = 0, 0, True
    for byte in units:
        if pending > 0:
            if byte >> 6 != 2:
                sound = False
            code = code << 6 | byte & 0x3F
            pending -= 1
            if pending == 0:
                codes.append(code)
        elif byte < 0x80:
            codes.append(byte)
        elif byte >= 0xE0:
            code, pending = byte & 0x0F, (byte >> 4) - 12
        elif byte >= 0xC2:
            code, pending = byte & 0x1F, 1
        else:
            sound = False
    if not sound or pending > 0 or max(codes) > 0x10FFFF:
        raise BadArgument("A text is not valid UTF-8.")
    return codes


def utf8_length(code: int) -> int:
    return 1 if code < 0x80 else 2 if code < 0x800 else 3 if code < 0x10000 else 4


def trie(strings: Iterable[str]) -> tuple[dict[int, int], list[int]]:
    """Edges from `node << 21 | code point` to a node, and the node at which each string ends. The root is 0."""
    edges: dict[int, int] = {}
    ends = []
    for string in strings:
        node = 0
        for code in map(ord, string):
            node = edges.setdefault(node << 21 | code, len(edges) + 1)
        ends.append(node)
    return edges, ends


def walk(edges: dict[int, int], codes: list[int]) -> int:
    """The node of a trie at which these characters end, or 0 if they leave it."""
    node, at, size = edges.get(codes[0], 0), 1, len(codes)
    while node > 0 and at < size:
        node = edges.get(node << 21 | codes[at], 0)
        at += 1
    return node
