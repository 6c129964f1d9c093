"""XLM's lower-casing and removal of accents. transformers does both in Python, so the tables are Python's."""

import functools
import unicodedata

from torch import nn

from workbench.tensorizer.unicode import characters


class Folding(nn.Module):
    """`lower()`, then NFD, and then nonspacing marks are dropped."""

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
