"""Labels that know more than their text. Each is a `str`, so whatever only shows a label needs no special case."""

from collections.abc import Iterable
from typing import Self

from workbench.errors import BadArgument


class Label(str):
    """Its `place` is where its owner can find it, such as "reviews.xlsx, row 7, column 'Sentiment'"."""

    __slots__ = ("place",)  # a table may have millions
    place: str

    def at(self, place: str) -> Self:
        self.place = place
        return self


class Listed(Label):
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


class Named(Label):
    """A class under the name that its table gives it. Its `number` there serves a model whose classes have no names."""

    number: int

    def __new__(cls, name: str, number: int) -> Self:
        label = super().__new__(cls, name)
        label.number = number
        return label

    def __getnewargs__(self) -> tuple[str, int]:  # type: ignore[override]
        return str(self), self.number


def place_of(label: str) -> str:
    """Empty for a label that came from no table."""
    return getattr(label, "place", "")


def bad_label(label: str, message: str) -> BadArgument:
    """An error that starts with the label's row and column."""
    return BadArgument(f"{place}: {message}" if (place := place_of(label)) else message)
