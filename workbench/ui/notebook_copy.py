"""The copy of the panel's runs that a saved notebook holds, and that a new panel takes them back from."""

from functools import partial
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from workbench.errors import WorkbenchError
from workbench.report import api, sections, views
from workbench.ui.chart import PlotlyScript
from workbench.ui.parts import Text, guarded, show
from workbench.ui.run_list import Listed, RunList
from workbench.ui.worker import Worker
from workbench.units import counted

FORMAT = 1
_ELSEWHERE = (
    "Runs are not kept in this notebook, which takes JupyterLab with the workbench installed. Save them in Runs."
)


class NotebookCopy(anywidget.AnyWidget):
    """notebook_copy.js hands `kept` to extensions/launcher, which writes it as an output of the panel's cell.

    That output's own runs come here first, once. Until they are listed, `kept` is None, and nothing is written.
    `notice` tells the user what is kept.
    """

    _esm = Path(__file__).with_suffix(".js")
    kept = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    script = traitlets.Any().tag(sync=True, **widgets.widget_serialization)  # so that the browser has plotly.js

    def __init__(self, runs: RunList, painter: Worker) -> None:
        super().__init__()
        self.notice, self._runs, self._views = Text("wb-muted", "wb-keeping"), runs, dict[int, dict[str, str]]()
        show(self, False)
        fail = partial(self.notice.say, tone="failed")
        self.on_msg(lambda _, message, buffers: painter.submit(partial(guarded, partial(self._take, message), fail)))

    def _take(self, message: dict[str, Any]) -> None:
        if self.kept is not None:  # the page was reloaded, and this panel's runs are newer than the notebook's
            return
        if not message["can_keep"]:
            self.notice.say(_ELSEWHERE)
            return
        try:
            earlier = _read(message["earlier"])
        except WorkbenchError as error:
            raise WorkbenchError(
                f"{error} The notebook's runs are left as they are, and new ones are not kept."
            ) from error
        self._runs.on_change.append(self._follow)
        self._runs.add(*earlier)

    def _follow(self) -> None:
        self._views = {n: self._views.get(n) or _view(listed) for n, listed in self._runs.by_number.items()}
        self.script = PlotlyScript.shared() if self._views else None
        self.kept = {"format": FORMAT, "head": str(views.html().kept(views.style())), "runs": [*self._views.values()]}
        which = counted(len(self._views), "run") if self._views else "each run"
        self.notice.say(f"Saving this notebook keeps {which}, with some of your inputs and their answers.")


def _read(earlier: Any) -> list[api.AnyRun]:
    match earlier:
        case None:
            return []
        case {"format": int(number)} if number > FORMAT:
            raise WorkbenchError(
                f"This notebook's runs have format {number}, newer than {FORMAT}. Upgrade the workbench."
            )
        case {"runs": [*texts]}:
            return [api.from_json(str(text), f"Run {n} of this notebook") for n, text in enumerate(texts, 1)]
    raise WorkbenchError("The list of this notebook's runs is damaged.")


def _view(listed: Listed) -> dict[str, str]:
    """The HTML before and after the main chart, that chart for the browser to make a picture of, and the run's JSON."""
    macros, shown = views.html(), sections.main(listed.run)
    chart = next((section for section in shown if section.figure), None)
    verdict, *table = (section.html for section in shown if section is not chart)
    return {
        "before": str(macros.about(listed.title, listed.run) + verdict + (macros.heading(chart) if chart else "")),
        "figure": chart.figure.to_json() if chart and chart.figure else "",
        "alt": chart.title if chart else "",
        "after": "".join(table),
        "json": api.as_json(listed.run),
    }
