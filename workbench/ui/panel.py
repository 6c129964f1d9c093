"""The workbench panel: a title, and the tabs, which share one worker thread."""

from collections.abc import Callable
from importlib import resources

import ipywidgets as widgets
import torch

from workbench.measure.environment import hardware
from workbench.models.devices import choose_device
from workbench.models.loading import ModelLike
from workbench.study.report import Report
from workbench.ui.compare_tab import CompareTab
from workbench.ui.controls import Controls
from workbench.ui.kernel_tab import KernelTab
from workbench.ui.parts import Text, row, show, styled
from workbench.ui.tab import Tab
from workbench.ui.tensorizer_tab import TensorizerTab
from workbench.ui.worker import Worker

# Each is built when it is first opened, since a chart carries megabytes of script.
LATER_TABS: dict[str, Callable[[Worker], Tab]] = {"Kernel": KernelTab, "Tensorizer": TensorizerTab}


class Workbench(widgets.VBox):
    """Pick a model, run its optimizations, and watch parity and timing fill in. `report` holds the last run's."""

    def __init__(self, model: "ModelLike | None" = None) -> None:
        self._worker = Worker()
        self._controls = Controls(self._worker, model)
        self._compare = CompareTab(self._worker, self._controls)
        self._tabs: dict[str, Tab] = {"Compare": self._compare}
        self._hardware = Text("wb-muted")
        bar = styled(widgets.ToggleButtons(options=[*self._tabs, *LATER_TABS]), "wb-tabs")
        self._pages = widgets.VBox([self._compare])
        css = resources.files(__package__).joinpath("panel.css").read_text()
        style = styled(widgets.HTML(f"<style>{css}</style>"), "wb-style")
        super().__init__(
            [
                style,
                row(Text("wb-title", text="Optimization workbench"), self._hardware),
                bar,
                self._controls,
                self._pages,
            ]
        )
        styled(self, "wb-panel", "wb-stack", "mathjax_ignore", "tex2jax_ignore")

        bar.observe(lambda change: self._open(change.new), "value")
        self._controls.device.observe(self._name_hardware, "value")
        self._name_hardware()

    @property
    def report(self) -> Report | None:
        return self._compare.report

    def __repr__(self) -> str:
        return "Workbench (run this cell in JupyterLab to see the panel)"

    def _open(self, name: str) -> None:
        if name not in self._tabs:
            self._tabs[name] = LATER_TABS[name](self._worker)
            self._pages.children = tuple(self._tabs.values())
        show(self._controls, name == "Compare")
        for title, tab in self._tabs.items():
            (tab.remove_class if title == name else tab.add_class)("wb-folded")

    def _name_hardware(self, _: object = None) -> None:
        device = choose_device(self._controls.device.value)
        why = "These" if torch.cuda.is_available() else "No GPU here, so these"
        self._hardware.say(hardware(device) + (f". {why} are CPU times." if device.type == "cpu" else ""))
