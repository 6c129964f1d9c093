"""Laying tokenized sentences out in padded rows: as PyText does for XLM, or as a Hub tokenizer does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import BadArgument
from workbench.tensorizer.pipeline import Tokenizer
from workbench.tensorizer.text import code_points
from workbench.tensorizer.torchscript import exported

INPUT_TYPES = ("text", "tokens")


class Tensorizer(nn.Module):
    """A subclass says how a string becomes ids (`_encode`), and how a row's sentences are cut and wrapped (`_wrap`)."""

    languages: dict[str, int]  # TorchScript does not inherit annotations, so each subclass repeats this one

    def __init__(
        self, tokenizer: Any, languages: Mapping[str, int], default_language: str | None, max_length: int, pad_id: int
    ) -> None:
        super().__init__()
        if not isinstance(max_length, int) or max_length < 2:
            raise BadArgument(f"max_length counts two special tokens, so it must be 2 or more, not {max_length!r}.")
        self.tokenizer, self.max_length, self.pad_id = tokenizer, max_length, pad_id
        self.languages = _table("languages", languages)
        if default_language is None:
            default_language = "en" if "en" in languages else next(iter(languages), "")
        self.default_language = self._language(default_language)

    def forward(
        self,
        texts: list[list[str]] | None = None,
        tokens: list[list[list[str]]] | None = None,
        languages: list[list[str]] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.tensorize(texts, tokens, languages)

    @exported
    def input_type(self) -> str:
        """`text` if `tensorize` takes `texts`, or `tokens` if it takes `tokens`."""
        return self.tokenizer.input_type()

    @exported
    def tensorize(
        self,
        texts: list[list[str]] | None = None,
        tokens: list[list[list[str]]] | None = None,
        languages: list[list[str]] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Rows of sentences, with a language for each, to int64 (tokens, pad_mask, languages, positions)."""
        rows = self._read(texts, tokens)
        if languages is not None and len(languages) != len(rows):
            raise BadArgument(f"There are {len(rows)} rows, and languages for {len(languages)}.")
        row_ids: list[int] = []
        row_languages: list[int] = []
        lengths: list[int] = []
        for index, row in enumerate(rows):
            if len(row) == 0:
                raise BadArgument(f"Row {index + 1} has no sentences.")
            spoken = [self.default_language] * len(row)
            if languages is not None:
                spoken = [self._language(name) for name in languages[index]]
            if len(spoken) != len(row):
                raise BadArgument(
                    f"Row {index + 1} has {len(row)} sentences and {len(spoken)} languages. Give a list with one "
                    "language for each sentence."
                )
            start = len(row_ids)
            for number, sentence in enumerate(self._wrap(row)):
                row_ids += sentence
                row_languages += [spoken[number]] * len(sentence)
            lengths.append(len(row_ids) - start)

        places = torch.arange(max(lengths) if len(lengths) > 0 else 0)
        real = places < torch.tensor(lengths, dtype=torch.int64).unsqueeze(1)
        mask = real.long()
        return (
            torch.full_like(mask, self.pad_id).masked_scatter_(real, torch.tensor(row_ids, dtype=torch.int64)),
            mask,
            torch.zeros_like(mask).masked_scatter_(real, torch.tensor(row_languages, dtype=torch.int64)),
            places * mask,
        )

    def _read(self, texts: list[list[str]] | None, tokens: list[list[list[str]]] | None) -> list[list[list[int]]]:
        if self.input_type() == "text":
            if texts is None or tokens is not None:
                raise BadArgument('This tokenizer takes raw text: give texts, as in [["A sentence."]], and no tokens.')
            if _are_bare_strings(texts):
                raise BadArgument('texts is a list of rows, each a list of sentences: [["One."], ["Two."]].')
            return [[self._encode(text) for text in row] for row in texts]
        if tokens is None or texts is not None:
            raise BadArgument(
                'This tokenizer takes words that are already split: give tokens, as in [[["A", "sentence", "."]]], '
                "and no texts."
            )
        return [[self._encode_words(words) for words in row] for row in tokens]

    def _encode_words(self, words: list[str]) -> list[int]:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips this block only if the test stands alone)
            if isinstance(words, str):
                raise BadArgument(f"A sentence of tokens is a list of words, not the string '{words}'.")
        ids: list[int] = []
        for word in words:
            ids += self._encode(word)
        return ids

    def _language(self, name: str) -> int:
        """Where there are no languages, the model reads none, and any name is 0."""
        if len(self.languages) > 0 and name not in self.languages:
            raise BadArgument(f"The language '{name}' is unknown. Use one of: {', '.join(self.languages.keys())}.")
        return self.languages.get(name, 0)

    def _encode(self, text: str) -> list[int]:
        raise NotImplementedError

    def _wrap(self, row: list[list[int]]) -> list[list[int]]:
        raise NotImplementedError


class XLMTensorizer(Tensorizer):
    """PyText's XLM tensorizer. Each sentence stands between two end tokens, in an equal share of `max_length`.

    `bos_id` replaces the first of the two. `tokenizer` is a module with `input_type()`, which gives `text` or `tokens`,
    and `tokenize(text)`, which gives a list of pieces; with none, words are looked up as they are. A call that gives no
    languages has `default_language`: by default `en` if it is known, and else the first.
    """

    vocab: dict[str, int]
    languages: dict[str, int]

    def __init__(
        self,
        vocab: Mapping[str, int],
        languages: Mapping[str, int],
        max_length: int,
        eos_id: int,
        pad_id: int,
        unk_id: int,
        bos_id: int | None = None,
        tokenizer: nn.Module | None = None,
        *,
        default_language: str | None = None,
    ) -> None:
        cutter: Any = _WholeWords() if tokenizer is None else tokenizer
        if not (hasattr(cutter, "tokenize") and hasattr(cutter, "input_type") and cutter.input_type() in INPUT_TYPES):
            raise BadArgument(
                f"A tokenizer needs tokenize(text), and an input_type() of text or tokens, and {type(cutter).__name__} "
                "lacks one. wb.tensorizer.tokenizer(model) builds such a tokenizer."
            )
        bos_id = eos_id if bos_id is None else bos_id
        _table("The special ids", {"eos_id": eos_id, "pad_id": pad_id, "unk_id": unk_id, "bos_id": bos_id})
        super().__init__(cutter, languages, default_language, max_length, pad_id)
        self.vocab, self.bos_id, self.eos_id, self.unk_id = _table("vocab", vocab), bos_id, eos_id, unk_id
        self.largest_id = max(bos_id, eos_id, pad_id, unk_id, *vocab.values())

    def _encode(self, text: str) -> list[int]:
        return [self.vocab.get(piece, self.unk_id) for piece in self.tokenizer.tokenize(text)]

    def _wrap(self, row: list[list[int]]) -> list[list[int]]:
        room = self.max_length // len(row) - 2
        _check_room(room, len(row), self.max_length)
        return [[self.bos_id] + ids[:room] + [self.eos_id] for ids in row]  # noqa: RUF005  (TorchScript has no *)


class HubTensorizer(Tensorizer):
    """A Hub tokenizer's layout: `<s> A </s>`, then `between`, `B </s>` and so on. The longest sentence is cut first.

    Where cut sentences cannot be equal, the spare places go to the earlier ones if `favors_first`, as transformers'
    Python tokenizers have it, and else to those that were longer or later.
    """

    between: list[int]
    languages: dict[str, int]

    def __init__(
        self,
        tokenizer: Tokenizer,
        languages: Mapping[str, int],
        max_length: int,
        bos_id: int,
        eos_id: int,
        pad_id: int,
        between: list[int],
        favors_first: bool,
    ) -> None:
        super().__init__(tokenizer, languages, None, max_length, pad_id)
        self.bos_id, self.eos_id, self.between, self.favors_first = bos_id, eos_id, between, favors_first
        self.largest_id = len(tokenizer.pieces) - 1

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text)

    def _wrap(self, row: list[list[int]]) -> list[list[int]]:
        count = len(row)
        room = self.max_length - 2 - (count - 1) * (len(self.between) + 1)
        _check_room(room, count, self.max_length)
        kept = [len(ids) for ids in row]
        shortest_first = [key % count for key in sorted([kept[i] * count + i for i in range(count)])]
        while len(shortest_first) > 0 and kept[shortest_first[0]] <= room // len(shortest_first):
            room -= kept[shortest_first.pop(0)]
        if self.favors_first:
            shortest_first.sort(reverse=True)
        for done, index in enumerate(shortest_first):
            kept[index] = room // (len(shortest_first) - done)
            room -= kept[index]
        return [([self.bos_id] if i == 0 else self.between) + row[i][: kept[i]] + [self.eos_id] for i in range(count)]


class _WholeWords(nn.Module):
    def input_type(self) -> str:
        return "tokens"

    def tokenize(self, text: str) -> list[str]:
        return [text]


def _check_room(room: int, sentences: int, max_length: int) -> None:
    if room < 0:
        raise BadArgument(
            f"A row of {sentences} sentences leaves no room for its special tokens in max_length {max_length}. Each "
            "row is a list of whole sentences."
        )


def _are_bare_strings(texts: list[list[str]]) -> bool:
    """TorchScript reads a string that stands for a list as its characters, so there it can only be recognized."""
    if not torch.jit.is_scripting():
        return any([isinstance(row, str) for row in texts])  # noqa: C419  (TorchScript parses no generators)
    most = 0
    for row in texts:
        most = max(most, len(row))
    if most < 3:
        return False
    for row in texts:
        for text in row:
            if len(text) > 4 or len(code_points(text)) != 1:
                return False
    return True


def _table(name: str, table: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(table, Mapping):
        raise BadArgument(f"{name} must map strings to ids, and is a {type(table).__name__}.")
    for key, value in table.items():
        if not isinstance(key, str) or not isinstance(value, int) or value < 0:
            raise BadArgument(f"{name} must map strings to integers from 0 on, and {key!r} is {value!r}.")
    return dict(table)
