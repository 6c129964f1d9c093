"""The Tensorizer tab: type sentences, and see their scripted tokens beside the Hub tokenizer's."""

from contextlib import closing
from functools import partial

import ipywidgets as widgets

from workbench.data.forms import PAIR_MARK
from workbench.errors import BadArgument
from workbench.runs import tokenization
from workbench.ui.parts import Text, row, styled
from workbench.ui.tab import Tab
from workbench.ui.worker import Worker

MODELS = ("FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "FacebookAI/xlm-mlm-xnli15-1024")
LAYOUTS = {"The model's own": False, "PyText's XLM": True}
NO_LANGUAGE = {"None: this model reads no language": ""}
SAMPLE = f"Hello World!\nWhere is the café?{PAIR_MARK}Das Café liegt am Fluss.\n東京は今日も晴れです 🌸"
HINT = f"One row on each line, and a pair as: first{PAIR_MARK}second"


class TensorizerTab(Tab):
    """Run builds the tensorizer and times it. From then on, the tokens follow the typing."""

    def __init__(self, worker: Worker) -> None:
        self.model = widgets.Combobox(MODELS[0], options=MODELS, description="Tokenizer of", continuous_update=False)
        self.pytext = widgets.Dropdown(options=LAYOUTS, description="Layout")
        self.max_length = widgets.BoundedIntText(0, min=0, max=2**20, description="Max length (0: the model's)")
        self.sentences = widgets.Textarea(SAMPLE, rows=4, description=f"Sentences. {HINT}")
        self.languages = [
            widgets.Dropdown(options=NO_LANGUAGE, description=f"Language of {which} sentences", disabled=True)
            for which in ("first", "second")
        ]
        settings = (self.model, self.pytext, self.max_length)
        self._fields = [styled(field, "wb-field") for field in (*settings, self.sentences, *self.languages)]
        for field in (self.model, self.sentences):
            styled(field, "wb-wide")
        form = [row(*settings), self.sentences, row(*self.languages)]

        self._verdict, self._tokens, self._notes = Text("wb-verdict"), widgets.HTML(), Text("wb-muted")
        results = styled(widgets.VBox([self._verdict, self._tokens, self._notes]), "wb-stack")
        super().__init__(worker, styled(widgets.VBox(form), "wb-stack"), results)
        self._built: dict[str, tokenization.SideBySide] = {}  # at most one, by its model's name
        self._edits = 0
        for field in (self.model, self.pytext):
            field.observe(lambda _: self.enqueue(self._offer_languages), "value")
        for field in self._fields:
            field.observe(self._edited, "value")

    def work(self) -> None:
        model, rows = self.model.value, self._rows()
        if model not in self._built:
            self.tell("Scripting the tokenizer, and proving it", 0.1)
            self._offer_languages()
            self._built = {model: tokenization.SideBySide(model)}
        both = self._built[model]
        verdict = self._draw(both, rows)
        with closing(both.benchmark(rows, self._languages(rows))) as rounds:
            for share, times in rounds:
                self.tell("Timing", share)
                if share == 1 or self.stopping.is_set():
                    self._verdict.say(f"{verdict} {times}")
                    break

    def state(self) -> object:
        return [field.value for field in self._fields]

    def _edited(self, _: object) -> None:
        self._edits += 1
        self.enqueue(partial(self._follow, self._edits))

    def _follow(self, edit: int) -> None:
        if edit != self._edits:  # a later one is waiting
            return
        try:
            if both := self._built.get(self.model.value):
                self._draw(both, self._rows())
        finally:  # the tokens are dimmed only where they could not follow
            self.mark_stale()

    def _draw(self, both: tokenization.SideBySide, rows: list[list[str]]) -> str:
        state = self.state()
        both.lay_out(self.max_length.value, self.pytext.value)
        compared = both.rows(rows, self._languages(rows))
        verdict = tokenization.verdict(compared)
        self._verdict.say(verdict)
        self._tokens.value = tokenization.as_html(compared)
        self._notes.say(" ".join([*both.notes, "The tokens follow your edits, and Run times them."]))
        self.mark_fresh(state)
        return verdict

    def _offer_languages(self) -> None:
        names = tokenization.language_names(self.model.value, self.pytext.value)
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
