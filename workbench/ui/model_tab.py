"""What the tabs that run the form's model share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ipywidgets as widgets

from workbench.study.shelf import Shelf
from workbench.ui.controls import Controls
from workbench.ui.tab import Tab
from workbench.ui.worker import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    """`worker` measures and `painter` draws, so that a chart answers a click during a run."""

    worker: Worker
    controls: Controls
    painter: Worker = field(default_factory=Worker)
    shelf: Shelf = field(default_factory=Shelf)


class ModelTab(Tab):
    def __init__(self, bench: Bench, form: widgets.Widget, results: widgets.Widget) -> None:
        self.bench = bench
        super().__init__(bench.worker, form, results)
        bench.controls.on_change.append(self.mark_stale)

    def run_with(self, run: Callable[..., T], clear: Callable[[], object]) -> T:
        """Call `run` with the form's model and arguments, once the old results are cleared."""
        controls = self.bench.controls
        model = controls.fetch(self.bench.shelf, self.tell, self.stopping)
        arguments: dict[str, Any] = controls.arguments()
        self.mark_fresh()
        self.paint(clear)
        self.tell("Loading the model", 0.0)
        return self.bench.shelf.use(
            model, arguments["device"], arguments["dtype"], lambda ready: run(ready, **arguments)
        )

    def paint(self, draw: Callable[[], object]) -> None:
        """Wait for the drawing, so that it takes no time from a measurement."""
        self.bench.painter.submit(draw).result()
