"""A scripted tensorizer beside the Hub's tokenizer: where their tokens differ, and what each takes."""

import difflib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.data.preprocessing import position_count
from workbench.errors import BadArgument, named
from workbench.measure import environment
from workbench.measure.timing import Timer, benchmark
from workbench.measure.timing.noise import NoiseMonitor
from workbench.models.loading import ModelLike, config_of
from workbench.report.api import TokenizerReport
from workbench.report.tokenization import Column, Row, Token
from workbench.tensorizer import XLMTensorizer, probe, torchscript
from workbench.tensorizer.building import Source
from workbench.tensorizer.reading import is_xlm, languages_of, read_layout
from workbench.units import counted

CPU = torch.device("cpu")
BENCHMARK_S = 2.0
MOST_SHOWN = 20  # rows; every one counts in the verdict
# The languages of XLM's XNLI checkpoints, for trying PyText's layout on a model that has none of its own.
XNLI_LANGUAGES = ("ar", "bg", "de", "el", "en", "es", "fr", "hi", "ru", "sw", "th", "tr", "ur", "vi", "zh")


def language_names(model: ModelLike, pytext: bool) -> list[str]:
    """The languages to choose from, by the config alone. Empty if the tensorizer would read none."""
    return list(languages_of(config_of(model)[0]) or (XNLI_LANGUAGES if pytext else ()))


class SideBySide:
    """A model's Hub tokenizer, and its scripted tensorizer."""

    def __init__(self, model: ModelLike) -> None:
        source = Source.of(model)
        self.hub, self._config, self.scripted = source.hub, source.config, source.script()
        self._tokenizer, self._layout = self.scripted.tokenizer, (0, False)
        self._pieces: list[str] = self._tokenizer.pieces

    def lay_out(self, max_length: int | None, pytext: bool) -> None:
        """Keep the tokenizer, which is slow to build. With `pytext`, `XLMTensorizer` lays its pieces out."""
        if (layout := (max_length or 0, pytext)) == self._layout:
            return
        most = position_count(self._config)
        if max_length and not 2 <= max_length <= most:
            raise BadArgument(f"{named('max_length')} must be from 2 to {most:,} for this model, not {max_length:,}.")
        module: Any = read_layout(self.hub, self._config, self._tokenizer, max_length or None)
        if pytext:
            languages = module.languages or {name: number for number, name in enumerate(XNLI_LANGUAGES)}
            special = (module.eos_id, module.pad_id, self.hub.unk_token_id)
            module = XLMTensorizer(self.hub.get_vocab(), languages, module.max_length, *special, None, self._tokenizer)
        self.scripted, self._layout = torchscript.compiled(module), layout

    def report(self, rows: Sequence[Sequence[str]], languages: list[list[str]] | None = None) -> TokenizerReport:
        """The tokens of both, with no times yet."""
        found = self.rows(rows, languages)
        shown = sorted(found, key=lambda row: row.same) if len(found) > MOST_SHOWN else found
        notes = [f"A row is cut off after {self.scripted.max_length} tokens. Both run on the CPU."]
        if is_xlm(self.hub):
            notes.append(
                "For XLM, ours is given a text already split into words. Only the original's time includes that."
            )
        return TokenizerReport(
            model=self._config.name_or_path or self._config.model_type,
            inputs=counted(len(found), "row") + ", in PyText's layout" * self._layout[1],
            hardware=environment.hardware(CPU),
            created=environment.now(),
            versions=environment.versions(),
            notes=tuple(notes),
            rows=tuple(shown[:MOST_SHOWN]),
            count=len(found),
            differing=sum(not row.same for row in found),
            tokens=sum(len(row.columns) for row in found),
        )

    def rows(self, rows: Sequence[Sequence[str]], languages: list[list[str]] | None = None) -> list[Row]:
        """Each row is a sentence or a pair."""
        ours = [tensor.tolist() for tensor in self.calls(rows, languages)[0]()]
        limit, found = self.scripted.max_length, []
        for row, ids, mask, language_ids, positions in zip(rows, *ours, strict=True):
            real = itertools.compress(zip(ids, language_ids, positions, strict=True), mask)
            scripted = [Token(self._pieces[number], number, *rest) for number, *rest in real]
            hub_ids = probe.hub_ids(self.hub, row, self.scripted.input_type(), truncation=True, max_length=limit)
            hub = list(map(Token, self.hub.convert_ids_to_tokens(hub_ids), hub_ids))
            found.append(Row(tuple(row), tuple(_aligned(scripted, hub)), limit in (len(scripted), len(hub))))
        return found

    def calls(
        self, rows: Sequence[Sequence[str]], languages: list[list[str]] | None = None
    ) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """The scripted tensorizer and the Hub's tokenizer, each making padded tensors of these rows."""
        if not rows or any(len(row) not in (1, 2) for row in rows):
            raise BadArgument("Give at least one row, each of one sentence or two.")
        least = 4 if self._layout[1] else self.hub.num_special_tokens_to_add(pair=True)
        if any(len(row) == 2 for row in rows) and (limit := self.scripted.max_length) < least:
            raise BadArgument(
                f"A pair needs {least} tokens to mark where its sentences start and end, and {named('max_length')} is "
                f"{limit}. Make it {least} or more."
            )
        given = probe.arguments(self.hub, rows, self.scripted.input_type())
        options = {"truncation": True, "max_length": self.scripted.max_length, "padding": True, "return_tensors": "pt"}
        batch = [row[0] if len(row) == 1 else tuple(row) for row in rows]
        return partial(self.scripted, **given, languages=languages), partial(self.hub, batch, **options)

    def benchmark(
        self, rows: Sequence[Sequence[str]], languages: list[list[str]] | None = None
    ) -> Generator[tuple[float, TokenizerReport], None, None]:
        """The share that is done and the report so far: first with no times, and then after each round."""
        yield 0.0, (report := self.report(rows, languages))
        scripted, hub = timers = [Timer([call]) for call in self.calls(rows, languages)]
        with environment.exclusive(CPU, threads=1):  # neither uses torch's threads, so none waits for a busy core
            for timer in timers * 3:  # TorchScript optimizes during its first two calls
                timer.repeats = 1
                timer.warm_up(CPU)
            monitor = NoiseMonitor(CPU)
            for share in monitor.during(benchmark(timers, CPU, BENCHMARK_S)):
                if error := scripted.error or hub.error:
                    raise error
                noise = monitor.noise(scripted.wall_ms, hub.wall_ms)
                found = replace(report, scripted_ms=tuple(scripted.wall_ms), hub_ms=tuple(hub.wall_ms))
                yield share, replace(found, noisy=noise.noisy, notes=report.notes + noise.notes)


def _aligned(scripted: list[Token], hub: list[Token]) -> Iterator[Column]:
    """So that one token too many marks one column, and not all that follow."""
    ids, hub_ids = ([token.id for token in side] for side in (scripted, hub))
    matcher = difflib.SequenceMatcher(None, ids, hub_ids, autojunk=False)
    for _, start, end, hub_start, hub_end in matcher.get_opcodes():
        yield from itertools.starmap(Column, itertools.zip_longest(scripted[start:end], hub[hub_start:hub_end]))
