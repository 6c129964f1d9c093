"""The Tensorizer tab: type sentences, and see their scripted tokens beside the Hub tokenizer's."""

from contextlib import closing
from functools import partial

import ipywidgets as widgets

from workbench.data.forms import PAIR_MARK
from workbench.errors import BadArgument
from workbench.report import sections
from workbench.report.api import TokenizerReport
from workbench.runs import tokenization
from workbench.ui.fields import Number
from workbench.ui.parts import Text, row, styled
from workbench.ui.results import Sections
from workbench.ui.tab import Shared, Tab

MODELS = ("FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "FacebookAI/xlm-mlm-xnli15-1024")
LAYOUTS = {"The model's own": False, "PyText's XLM": True}
NO_LANGUAGE = {"Not needed by this model": ""}
_ABOUT = (
    "A tokenizer cuts a text into tokens, and the model reads each token's number, its id. Our tensorizer does that in "
    "a form that can be saved in one file with the model. This checks and times it."
)
SAMPLE = f"Hello World!\nWhere is the café?{PAIR_MARK}Das Café liegt am Fluss.\n東京は今日も晴れです 🌸"
HINT = f"One row on each line, and a pair as: first{PAIR_MARK}second"


class TensorizerTab(Tab):
    """Run builds the tensorizer and times it. From then on, the tokens follow the typing.

    A run that is stopped leaves the last result as it was.
    """

    def __init__(self, shared: Shared) -> None:
        self.model = widgets.Combobox(MODELS[0], options=MODELS, description="Tokenizer of", continuous_update=False)
        self.pytext = widgets.Dropdown(options=LAYOUTS, description="Layout")
        self.max_length = Number(
            "Max length", "the model's own", "a whole number from 2 up", lambda n: n >= 2 and not n % 1, "tokens"
        )
        self.max_length.continuous_update = False  # or the 1 of 128 would be refused
        self.sentences = widgets.Textarea(SAMPLE, rows=4, description=f"Sentences. {HINT}")
        self.languages = [
            widgets.Dropdown(options=NO_LANGUAGE, description=f"Language of {which} sentences", disabled=True)
            for which in ("first", "second")
        ]
        settings = (self.model, self.pytext, self.max_length)
        self._fields = [styled(field, "wb-field") for field in (*settings, self.sentences, *self.languages)]
        for field in (self.model, self.sentences):
            styled(field, "wb-wide")
        form = [Text("wb-muted", text=_ABOUT, explains=True), row(*settings), self.sentences, row(*self.languages)]

        self._results, self._notice = Sections(), Text("wb-muted")
        results = styled(widgets.VBox([self._results, self._notice]), "wb-stack")
        super().__init__(shared, styled(widgets.VBox(form), "wb-stack"), results)
        self._built: dict[str, tokenization.SideBySide] = {}  # at most one, by its model's name
        self._edits = 0
        self._drawn_for: object = None  # the state of the fields that the results show
        for field in (self.model, self.pytext):
            field.observe(lambda _: self.enqueue(self._offer_languages), "value")
        for field in self._fields:
            field.observe(self._edited, "value")

    def work(self) -> None:
        model, rows = self.model.value.strip(), self._rows()
        self.max_length.number()  # a mistake is told before the download
        if model not in self._built:
            self.tell("Building our tensorizer, and checking it", 0.1)
            self._offer_languages()
            self._built = {model: tokenization.SideBySide(model)}
        state, both = self.state(), self._laid_out(self._built[model])
        with closing(both.benchmark(rows, self._languages(rows))) as rounds:
            for share, report in rounds:
                self.tell("Timing", share)
                if not report.scripted_ms:
                    if self._drawn_for is None:
                        self._show(report, state)
                    self.reveal()
                if self.stopping.is_set():
                    return
        self._show(report, state)
        self.add_to_runs(report)

    def state(self) -> object:
        return [field.value for field in self._fields]

    def _edited(self, _: object) -> None:
        self._edits += 1
        self.enqueue(partial(self._follow, self._edits))

    def _follow(self, edit: int) -> None:
        if edit != self._edits:  # a later one is waiting
            return
        try:
            if (state := self.state()) != self._drawn_for and (both := self._built.get(self.model.value.strip())):
                rows = self._rows()
                self._show(self._laid_out(both).report(rows, self._languages(rows)), state)
        finally:  # the tokens are dimmed only where they could not follow
            self.mark_stale()

    def _laid_out(self, both: tokenization.SideBySide) -> tokenization.SideBySide:
        both.lay_out(int(self.max_length.number() or 0), self.pytext.value)
        return both

    def _show(self, report: TokenizerReport, state: object) -> None:
        self._results.draw(sections.main(report))
        self._notice.say("The tokens follow your edits. Press Run to time them, and to keep them in Runs.")
        self._drawn_for = state
        self.mark_fresh(state)

    def _offer_languages(self) -> None:
        names = tokenization.language_names(self.model.value.strip(), self.pytext.value)
        for field in self.languages:
            before = field.value
            field.options, field.disabled = names or NO_LANGUAGE, not names
            field.value = next((name for name in (before, "en", *names) if name in names), "")

    def _rows(self) -> list[list[str]]:
        if not (rows := [line.split(PAIR_MARK, 1) for line in self.sentences.value.split("\n") if line]):
            raise BadArgument(f"There are no sentences yet. {HINT}")
        return rows

    def _languages(self, rows: list[list[str]]) -> list[list[str]] | None:
        chosen = [field.value for field in self.languages]
        return [chosen[: len(row)] for row in rows] if all(chosen) else None
