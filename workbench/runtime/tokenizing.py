"""From texts to tokens, with the `tokenizers` package, on no more threads than were asked for."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from .errors import BadArgument, WorkbenchError

Text: TypeAlias = str | tuple[str, str]
LONG_TEXT = 2**16  # characters, past which a text is cut before it is tokenized


def within_reach(text: str, count_tokens: Callable[[str], int], limit: int, from_end: bool) -> str:
    """A long text without the part that truncation drops anyway. A tokenizer holds hundreds of bytes for each token."""
    size = LONG_TEXT
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        if count_tokens(part) > 2 * limit + 256:  # so the word that was cut in two lies far from those that are kept
            return part
        size *= 2
    return text


class Tokenizing:
    """`source` is the content of a tokenizer.json. Texts are cut as it says, unless `truncates` is off."""

    def __init__(self, source: bytes, settings: Mapping[str, Any], threads: int, truncates: bool = True) -> None:
        self._source, self._settings, self._threads, self._process = source, settings, threads, os.getpid()
        self._adds_special_tokens = settings.get("add_special_tokens", True)
        self._uncut: Any = None
        self.tokenizer = self._opened()
        truncation = self.tokenizer.truncation or {}
        self.limit: int | None = truncation.get("max_length")
        self._cuts, self._from_end = truncates and bool(truncation), truncation.get("direction") == "left"
        if not truncates:
            self.tokenizer.no_truncation()

    def encode(self, texts: Sequence[Text], with_offsets: bool = False) -> list[Any]:
        """An `Encoding` for each. Without offsets it is faster, and has no `tokens` either."""
        encode = self.tokenizer.encode_batch if with_offsets else self.tokenizer.encode_batch_fast
        if self._cuts:
            texts = [self._shortened(text) for text in texts]
        # The package has one pool of threads for a process, which a fork leaves behind. A batch of one does not use it.
        uses_pool = len(texts) == 1 or (self._threads > 1 and os.getpid() == self._process)
        try:
            if uses_pool:
                return encode(texts, add_special_tokens=self._adds_special_tokens)
            return [encode([text], add_special_tokens=self._adds_special_tokens)[0] for text in texts]
        except TypeError:
            if broken := [text for text in texts if re.search("[\ud800-\udfff]", "".join(text))]:
                raise BadArgument(f"{broken[0]!r:.60} is not UTF-8 text, or holds half of an emoji.") from None
            raise

    def _opened(self) -> Any:
        from tokenizers import Tokenizer, __version__

        if not hasattr(Tokenizer, "from_buffer"):  # from 1.0 on
            raise WorkbenchError(f"tokenizers {__version__} is too new for this folder. Install its requirements.txt.")
        tokenizer = Tokenizer.from_buffer(self._source)
        tokenizer.encode_special_tokens = self._settings["split_special_tokens"]
        return tokenizer

    def _shortened(self, text: Any) -> Any:
        if not isinstance(text, str):
            return self._shortened(text[0]), self._shortened(text[1])
        return text if len(text) <= LONG_TEXT else within_reach(text, self._count, self.limit or 0, self._from_end)

    def _count(self, text: str) -> int:
        """With a second tokenizer, since other threads may be using the first."""
        if self._uncut is None:
            uncut = self._opened()
            uncut.no_truncation()
            self._uncut = uncut
        return len(self._uncut.encode_batch_fast([text.encode(errors="replace").decode()])[0])
