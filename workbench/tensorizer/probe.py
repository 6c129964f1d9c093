"""A built tokenizer or tensorizer proves itself against the Hub's before it is handed over."""

import re
from collections.abc import Sequence
from typing import Any

from workbench.errors import Unsupported
from workbench.hub.reading import quiet
from workbench.tensorizer.reading import is_xlm

PROBE = (
    "Hello World! It's 9:41, and they'll've paid $1,250.75.",
    "  Two spaces,\ta tab\r\nand\u00a0odd\u2003ones \u200b\x00 ",
    "Déjà vu, de\u0301ja\u0300 vu, ª\u0301 e\u0323\u0302 İstanbul ΟΔΟΣ ﬁn ½ ™",
    "\uff28\uff49\u3000東京のｶﾞｲﾄﾞ 한국어 \u1112\u1161\u11ab Привет مرحبا क्षत्रिय น้ำ",
    "👩\u200d💻 🇨🇭 \U0010fffd\U0010fffd \u2581\u2581x",
    "unbelievably" * 30,
    "",
)


def split_words(hub: Any, text: str) -> list[str]:
    """The words to give a tokenizer that takes them, for it to do what the Hub's does with `text`."""
    if not is_xlm(hub):
        return text.split()
    added = sorted(hub.get_added_vocab(), key=len, reverse=True)
    words: list[str] = []
    for number, part in enumerate(re.split(f"({'|'.join(map(re.escape, added))})", text)):
        # Called on a text, the Hub's XLM tokenizer always splits it by the rules for English.
        words += [part] if number % 2 else hub.moses_tokenize(hub.moses_pipeline(part, "en"), "en")
    return words


def hub_ids(hub: Any, row: Sequence[str], input_type: str, **options: Any) -> list[int]:
    """The Hub tokenizer's ids for one sentence or a pair."""
    split = input_type == "tokens" and not is_xlm(hub)
    with quiet():  # as batches of one: given alone, an empty second sentence is taken for none
        sides = [[split_words(hub, text) if split else text] for text in row]
        return list(hub(*sides, is_split_into_words=split, **options)["input_ids"][0])


def arguments(hub: Any, rows: Sequence[Sequence[str]], input_type: str) -> dict[str, Any]:
    """Rows of texts, in the form that a tensorizer takes."""
    if input_type == "text":
        return {"texts": [list(row) for row in rows]}
    return {"tokens": [[split_words(hub, text) for text in row] for row in rows]}


def verify_tokenizer(hub: Any, tokenizer: Any) -> None:
    takes = tokenizer.input_type()
    for text in _texts(hub):
        parts = [text] if takes == "text" else split_words(hub, text)
        actual = [number for part in parts for number in tokenizer(part)]
        _hold(text, actual, hub_ids(hub, [text], takes, add_special_tokens=False))


def verify_tensorizer(hub: Any, tensorizer: Any) -> None:
    """Its layout too, with pairs that are cut. Those are checked at two short lengths: the rule is the same at any."""
    verify_tokenizer(hub, tensorizer.tokenizer)
    takes, own_length = tensorizer.input_type(), tensorizer.max_length
    short, long, longer = "Yes", PROBE[0], PROBE[0] * 2
    rows = [[""], [longer], [short, long], [long, short], [long, longer], [longer, long], [long, long]]
    for tensorizer.max_length in (14, 15):
        ids, mask, _, _ = tensorizer(**arguments(hub, rows, takes))
        for row, actual, real in zip(rows, ids, mask, strict=True):
            expected = hub_ids(hub, row, takes, truncation=True, max_length=tensorizer.max_length)
            _hold(" | ".join(row), actual[real.bool()].tolist(), expected)
    tensorizer.max_length = own_length


def _texts(hub: Any) -> list[str]:
    added = list(hub.get_added_vocab())
    spread = added[:: len(added) // 50 + 1]
    return [*PROBE, *(f"{token}A {token}  b{token}{token}" for token in spread)]


def _hold(text: str, actual: list[int], expected: list[int]) -> None:
    if actual != expected:
        at = next(i for i in range(len(actual) + 1) if actual[i : i + 1] != expected[i : i + 1])
        raise Unsupported(
            f"The scripted tokenizer differs from the Hub's on the probe {text[:60]!r}: from token {at} it gives "
            f"{actual[at : at + 4]}, not {expected[at : at + 4]}."
        )
