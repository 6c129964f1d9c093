"""Labels that know more than their text. Each is a `str`, so whatever only shows a label needs no special case."""

from collections.abc import Iterable
from typing import Self


class Listed(str):
    """A label that was a list: a tag for each word, or several right answers. Its text has spaces between the `parts`.

    A question that has no answer, as in SQuAD 2, has no parts.
    """

    parts: tuple[str, ...]

    def __new__(cls, parts: Iterable[str] = ()) -> Self:
        parts = tuple(parts)
        label = super().__new__(cls, " ".join(parts))
        label.parts = parts
        return label

    def __getnewargs__(self) -> tuple[tuple[str, ...]]:  # type: ignore[override]
        return (self.parts,)


class Named(str):
    """A class under the name that its table gives it. Its `number` there serves a model whose classes have no names."""

    number: int

    def __new__(cls, name: str, number: int) -> Self:
        label = super().__new__(cls, name)
        label.number = number
        return label

    def __getnewargs__(self) -> tuple[str, int]:  # type: ignore[override]
        return str(self), self.number
