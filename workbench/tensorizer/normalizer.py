"""Normalizing text before it is cut: SentencePiece's rules, and XLM's lower-casing and accent removal."""

import functools
import unicodedata

import numpy as np
from torch import nn

from workbench.tensorizer.text import utf8_length
from workbench.tensorizer.unicode import characters, grapheme_kinds

_BREAKS = ("Control", "CR", "LF")
_EXTENDS = ("Extend", "Bridge", "Linker")
_HANGUL = {"L": ("L", "V", "LV", "LVT"), "V": ("V", "T"), "LV": ("V", "T"), "T": ("T",), "LVT": ("T",)}
_KINDS = ("Other", *_BREAKS, *_EXTENDS, *_HANGUL, "ZWJ", "SpacingMark", "Prepend", "Pictograph", "Consonant")
_STATES = (*_KINDS, "Pictograph ZWJ", "Consonant Linker")


class Precompiled(nn.Module):
    """SentencePiece's normaliser, as the Hub's tokenizers apply it. It is not NFKC, nor quite SentencePiece's own:
    a grapheme of under six bytes is replaced whole by the shortest rule that it starts with, and any other character by
    character."""

    rules: dict[int, list[int]]
    kinds: dict[int, int]

    def __init__(self, charsmap: bytes) -> None:
        super().__init__()
        # A key packs up to three characters, which is the most that a short grapheme holds.
        self.rules = {
            sum(ord(character) << 21 * place for place, character in enumerate(source)): list(map(ord, target))
            for source, target in read_rules(charsmap).items()
            if len(source) <= 3
        }
        self.kinds = {code: _KINDS.index(kind) for code, kind in grapheme_kinds().items()}
        steps = [_step(state, kind) for state in _STATES for kind in _KINDS]
        self.joins = [joins for joins, _ in steps]
        self.next_state = [_STATES.index(state) * len(_KINDS) for _, state in steps]
        self.first_state = _STATES.index("Control") * len(_KINDS)

    def forward(self, codes: list[int]) -> list[int]:
        rules, kinds, joins, next_state = self.rules, self.kinds, self.joins, self.next_state
        result: list[int] = []
        # Each character is replaced alone, and that is undone in the rare case that it opens a short grapheme.
        state, joined, seen = self.first_state, 0, 0
        for code in codes:
            step = state + kinds.get(code, 0)
            state = next_state[step]
            if joins[step]:
                joined += 1
            elif joined > 0:
                self._replace_whole(codes[seen - joined - 1 : seen], result)
                joined = 0
            if code in rules:
                result += rules[code]
            else:
                result.append(code)
            seen += 1
        if joined > 0:
            self._replace_whole(codes[seen - joined - 1 :], result)
        return result

    def _replace_whole(self, grapheme: list[int], result: list[int]) -> None:
        """`result` ends with this grapheme, replaced character by character."""
        if len(grapheme) > 3 or sum([utf8_length(code) for code in grapheme]) >= 6:
            return
        key = 0
        for place, code in enumerate(grapheme):
            key |= code << 21 * place
            if key in self.rules:
                for _ in range(sum([len(self.rules.get(part, [part])) for part in grapheme])):
                    result.pop()
                result += self.rules[key]
                return


def read_rules(charsmap: bytes) -> dict[str, str]:
    """The rules that can ever apply: those of under six bytes that do not start with another.

    The map is a size, a double-array trie over bytes, and NUL-ended replacements. A unit of the trie holds its label in
    bits 0-7 and 31, whether a rule ends there in bit 8, and from bit 9 on where its children are.
    """
    size = int.from_bytes(charsmap[:4], "little")
    units, targets = np.frombuffer(charsmap, "<u4", size // 4, 4).astype(np.int64), charsmap[4 + size :]
    children = np.arange(len(units)) ^ (units >> 10) << ((units & 1 << 9) >> 6)
    labels, every_byte = units & (1 << 31 | 0xFF), np.arange(1, 256)
    rules, paths = {}, [(b"", 0)]
    while paths:
        source, node = paths.pop()
        if units[node] >> 8 & 1:
            start = units[children[node]] & ~(1 << 31)
            rules[source.decode()] = targets[start : targets.index(0, start)].decode()
        elif len(source) < 5:
            found = every_byte[labels[children[node] ^ every_byte] == every_byte]
            paths += [(source + bytes([byte]), children[node] ^ byte) for byte in found]
    return rules


def _step(state: str, kind: str) -> tuple[bool, str]:
    """Whether a character of this kind joins the grapheme so far, and the state after it.

    Flags are left out: one half of one is four bytes, so no short grapheme depends on how they pair.
    """
    if state in _BREAKS or kind in _BREAKS:
        return (state, kind) == ("CR", "LF"), kind
    if state == "Pictograph" and kind in (*_EXTENDS, "ZWJ"):
        return True, "Pictograph ZWJ" if kind == "ZWJ" else state
    if state.startswith("Consonant") and kind in ("Bridge", "Linker", "ZWJ"):
        return True, "Consonant Linker" if kind == "Linker" else state
    joins = (
        state == "Prepend"
        or kind in (*_EXTENDS, "ZWJ", "SpacingMark", *_HANGUL.get(state, ()))
        or (state, kind) in (("Pictograph ZWJ", "Pictograph"), ("Consonant Linker", "Consonant"))
    )
    return joins, kind


class Folding(nn.Module):
    """`lower()`, then NFD, and then nonspacing marks are dropped. The tables are Python's, as in transformers."""

    folds: dict[int, list[int]]

    def __init__(self) -> None:
        super().__init__()
        self.folds, self.orders, self.cased = _tables()

    def forward(self, codes: list[int]) -> list[int]:
        result: list[int] = []
        marks: list[int] = []  # spacing marks in a row, as keys that sort them as NFD does
        for index, code in enumerate(codes):
            final_sigma = code == 0x3A3 and self._has_case(codes, index, -1) and not self._has_case(codes, index, 1)
            for part in [0x3C2] if final_sigma else self.folds.get(code, [code]):
                if part in self.orders:
                    marks.append(self.orders[part] << 53 | len(marks) << 21 | part)
                    continue
                if len(marks) > 0:
                    result += [mark & 0x1FFFFF for mark in sorted(marks)]
                    marks.clear()
                if part >= 0:
                    result.append(part)
        return result + [mark & 0x1FFFFF for mark in sorted(marks)]

    def _has_case(self, codes: list[int], index: int, step: int) -> bool:
        """Whether the nearest character on one side, passing over the likes of apostrophes, is a cased letter."""
        index += step
        while index >= 0 and index < len(codes):
            if codes[index] not in self.cased or self.cased[codes[index]]:
                return codes[index] in self.cased
            index += step
        return False


@functools.cache
def _tables() -> tuple[dict[int, list[int]], dict[int, int], dict[int, bool]]:
    """What characters become, the combining classes of those left, and which are cased (True) or passed over (False).

    -1 stands for a dropped mark across which others may not be reordered.
    """
    folds, orders, cased = {}, {}, {}
    for character in characters():
        code, category = ord(character), unicodedata.category(character)
        if category in ("Cn", "Co"):
            continue
        parts = unicodedata.normalize("NFD", character.lower())
        if parts != character or category == "Mn":
            accents = {part for part in parts if unicodedata.category(part) == "Mn"}
            kept = [part for part in parts if part not in accents or not unicodedata.combining(part)]
            folds[code] = [-1 if part in accents else ord(part) for part in kept]
        elif order := unicodedata.combining(character):
            orders[code] = order
        if f"a{character}Σ".lower().endswith("ς"):
            cased[code] = f"{character}Σ".lower().endswith("ς")
    return folds, orders, cased
