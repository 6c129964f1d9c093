"""The words and phrases to ban, from a list of them or from a line as people type it."""

import re
import unicodedata
from typing import Any

from workbench.errors import BadArgument

_DOUBLE = '"“”„«»「」'
_SINGLE = "'\u2018\u2019\u201a\u02bc`\u00b4"  # each is also typed as an apostrophe
_BETWEEN = ",;\n\t\uff0c\uff1b\u3001"  # the last three are the commas and the semicolon of Chinese and Japanese
_QUOTED = re.compile(rf"[{_DOUBLE}][^{_DOUBLE}]+[{_DOUBLE}]|(?<!\w)[{_SINGLE}].+?[{_SINGLE}](?!\w)")
# A comma in quotes, or in 1,000, divides nothing.
_ITEM = re.compile(rf"(?:{_QUOTED.pattern}|\d,\d{{3}}|[^{_BETWEEN}])+")


def words_in(given: Any) -> list[str]:
    """One text lists them with commas between. They come without their quotes, and with straight apostrophes."""
    words = _listed(given) if isinstance(given, str) else given if isinstance(given, list) else [given] * bool(given)
    for word in words:
        if not isinstance(word, str) or not word.strip():
            raise BadArgument(f"A word to ban must be text that is not empty, not {word!r}.")
    return list(map(_plain, words))


def _listed(line: str) -> list[str]:
    """The line may be in the brackets of a Python list, or end in a full stop."""
    line = re.sub(rf"(?s)\A\[\s*([{_DOUBLE}{_SINGLE}].*)\]\Z", r"\1", line.strip())
    words = []
    for item in filter(str.strip, _ITEM.findall(re.sub(rf"(?<=[\w{_DOUBLE}{_SINGLE}])\.\Z", "", line))):
        if (quoted := _QUOTED.findall(item)) and _QUOTED.sub("", item).strip():
            raise BadArgument(
                f"Only a part of {item.strip()!r:.100} is in quotes. Put commas between the words or phrases to ban, "
                "and quotes around the whole of each or not at all."
            )
        words += quoted or [item]
    return words


def _plain(word: str) -> str:
    """Quotation marks around the whole of it go. One that stands alone, or within a phrase, is to be banned too."""
    word = " ".join(unicodedata.normalize("NFC", word).split())
    if not set(bare := word.strip(f"{_DOUBLE} ")).isdisjoint(_DOUBLE):
        bare = word
    if len(bare) > 2 and bare[0] in _SINGLE and bare[-1] in _SINGLE:
        bare = bare[1:-1].strip()
    return re.sub(f"[{_SINGLE}]", "'", bare) if bare.strip(_SINGLE) else word
