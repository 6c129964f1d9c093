"""The workbench panel: a title, and the tabs, which share one thread that measures."""

import sys
from collections.abc import Callable
from importlib import import_module

import ipywidgets as widgets
import torch

from workbench.measure.environment import hardware
from workbench.models.devices import choose_device
from workbench.models.loading import ModelLike
from workbench.report import views
from workbench.report.api import AnyRun, Capacity, Curves, Report
from workbench.runs.optimized import Optimized
from workbench.ui.best_tab import BestTab
from workbench.ui.code_tab import CodeTab
from workbench.ui.compare_tab import CompareTab
from workbench.ui.controls import Controls
from workbench.ui.kernel_tab import KernelTab
from workbench.ui.notebook_copy import NotebookCopy
from workbench.ui.parts import Text, meanings, row, styled, stylesheet, toggle
from workbench.ui.runs_tab import RunsTab
from workbench.ui.sweep_tab import SweepTab
from workbench.ui.tab import Shared
from workbench.ui.tensorizer_tab import TensorizerTab
from workbench.ui.worker import Worker
from workbench.units import size_text

_BEST = "Find the best"
# panel.css shows this alone once the kernel is gone. Only extensions/launcher shows the button, and answers it.
_GONE = (
    "This panel ended with its kernel. Run its cell again for a new one. "
    '<button class="wb-reopen jupyter-button mod-primary">Run the cell</button>'
)


class Workbench(widgets.VBox):
    """Pick a model, run its variants, and watch their answers and times fill in."""

    def __init__(self, model: "ModelLike | None" = None) -> None:
        if "google.colab" in sys.modules:  # without this, Colab draws no plotly widget
            import_module("google.colab.output").enable_custom_widget_manager()
        worker = Worker()
        self._shared = shared = Shared(worker, Controls(worker, model))
        self._runs, copy = RunsTab(shared.runs, shared.painter), NotebookCopy(shared.runs, shared.painter)
        self._makers: dict[str, Callable[[], widgets.Widget]] = {  # a tab is built when it is first opened
            "Compare": lambda: CompareTab(shared),
            _BEST: lambda: BestTab(shared),
            "Sweep": lambda: SweepTab(shared),
            "Code": lambda: CodeTab(shared.runs),
            "Runs": lambda: self._runs,
            "Kernel": lambda: KernelTab(shared),
            "Tensorizer": lambda: TensorizerTab(shared),
        }
        self._tabs: dict[str, widgets.Widget] = {}
        self._hardware, self._pages = Text("wb-muted", "wb-hardware"), widgets.VBox()
        self._free = styled(
            widgets.Button(description="Free memory", tooltip="Unload the kept model, and the winner of a search"),
            "wb-free",
        )
        self._bar = styled(widgets.ToggleButtons(options=list(self._makers)), "wb-tabs")
        title = row(Text("wb-title", text="Optimization workbench"), self._hardware, self._free)
        style, gone = stylesheet("panel.css", views.style() + meanings()), styled(widgets.HTML(_GONE), "wb-gone")
        super().__init__([style, gone, copy, title, copy.notice, self._bar, shared.controls, self._pages])
        styled(self, "wb-panel", "wb-report", "wb-stack", "mathjax_ignore", "tex2jax_ignore")

        self._bar.observe(lambda change: self._open(change.new), "value")
        self._free.on_click(self._ask_to_free)
        shared.controls.device.observe(self._name_hardware, "value")
        shared.runs.on_change.append(lambda: setattr(self._free, "description", "Free memory"))
        self._name_hardware()
        self._open("Compare")

    @property
    def report(self) -> AnyRun | None:
        """The run in progress or the last one, whatever its kind."""
        return next(reversed(self._latest_last), None)

    @property
    def curves(self) -> Curves | None:
        """The same, among the sweeps."""
        return next((run for run in reversed(self._latest_last) if isinstance(run, Curves)), None)

    @property
    def _latest_last(self) -> list[AnyRun]:
        own = [listed.run for listed in self._shared.runs.by_number.values() if not listed.file]
        return [*own, *self._shared.shown]

    @property
    def reports(self) -> tuple[Report, ...]:
        """Every comparison and search so far, and those loaded in the Runs tab, oldest first."""
        return tuple(run for run in self._shared.runs.runs if isinstance(run, Report))

    @property
    def sweeps(self) -> tuple[Curves, ...]:
        """Every sweep so far, and those loaded in the Runs tab, oldest first."""
        return tuple(run for run in self._shared.runs.runs if isinstance(run, Curves))

    @property
    def capacities(self) -> tuple[Capacity, ...]:
        """The same, of the runs that found how many requests a second a winner answers."""
        return tuple(run for run in self._shared.runs.runs if isinstance(run, Capacity))

    @property
    def best(self) -> Optimized | None:
        """What Find the best last gave, until its memory is freed."""
        return self._tabs[_BEST].best if _BEST in self._tabs else None

    def __repr__(self) -> str:
        return "Workbench (run this cell in JupyterLab to see the panel)"

    def _open(self, name: str) -> None:
        if name not in self._tabs:
            self._tabs[name] = self._makers[name]()
            self._pages.children = tuple(self._tabs.values())
        self._shared.controls.use(getattr(self._tabs[name], "uses", ()))
        self._runs.set_open(name == "Runs")
        for title, tab in self._tabs.items():
            toggle(tab, "wb-folded", title != name)

    def _ask_to_free(self, _: object) -> None:
        def free() -> None:
            held = self._shared.cache.held_bytes
            if _BEST in self._tabs:
                self._tabs[_BEST].forget()
            self._shared.cache.clear()
            self._free.description = f"Free memory ({f'freed {size_text(held)}' if held else 'none was held'})"

        self._free.description = "Freeing memory, after any run…"
        self._shared.worker.submit(free)

    def _name_hardware(self, _: object = None) -> None:
        device = choose_device(self._shared.controls.device.value)
        why = "These" if torch.cuda.is_available() else "No GPU here, so these"
        self._hardware.say(hardware(device) + (f". {why} are CPU times." if device.type == "cpu" else ""))
