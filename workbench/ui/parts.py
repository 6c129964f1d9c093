"""Small pieces of layout, styled by panel.css."""

from collections.abc import Callable, Sequence
from html import escape
from importlib import resources
from typing import Any

import anywidget
import ipywidgets as widgets

from workbench.errors import explain


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def toggle(widget: widgets.DOMWidget, name: str, is_on: object) -> None:
    """Give or take a CSS class."""
    (widget.add_class if is_on else widget.remove_class)(name)


def stylesheet(name: str, before: str = "") -> widgets.HTML:
    css = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return styled(widgets.HTML(f"<style>{before}{css}</style>"), "wb-style")


def show(widget: widgets.DOMWidget, visible: object) -> None:
    widget.layout.display = None if visible else "none"


def row(*children: widgets.Widget) -> widgets.Box:
    return styled(widgets.Box(children), "wb-row")


def offer(field: Any, options: Sequence[tuple[str, Any]]) -> None:
    """Give a field these labels and values. Its choice stays if it can, and is otherwise the first."""
    if tuple(options) != tuple(field.options):
        values, chosen = [value for _, value in options], field.value
        field.options = tuple(options)
        field.value = chosen if chosen in values else next(iter(values), None)


class Text(widgets.HTML):
    """Plain text, hidden while it is empty."""

    def __init__(self, *classes: str, text: str = "") -> None:
        super().__init__()
        styled(self, "wb-text", *classes)
        self.say(text)

    def say(self, text: str, tone: str = "") -> None:
        self.value = f'<span class="wb-{tone}">{escape(text)}</span>' if tone else escape(text)
        show(self, text)


def guarded(job: Callable[[], object], say: Callable[[str], object]) -> None:
    """Do the job. An error, or a call of `sys.exit`, becomes a sentence."""
    try:
        job()
    except BaseException as error:
        say(explain(error))


class Keys(anywidget.AnyWidget):
    """With the focus on a list or a tick, JupyterLab takes an arrow to mean the next cell, and `x` to cut this one.

    It listens on the document, so plain keys from the panel stop just short of that. Chords and Escape still pass.
    """

    _esm = """
    function keep(event) {
      const chord = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
      if (!chord && event.key !== "Escape" && event.target.closest?.(".wb-panel")) event.stopPropagation();
    }

    export default {
      render() {
        const own = (event) => keep(event); // each view removes its own listener
        document.body.addEventListener("keydown", own);
        return () => document.body.removeEventListener("keydown", own);
      },
    };
    """

    def __init__(self) -> None:
        super().__init__()
        show(self, False)
