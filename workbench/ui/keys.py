"""Keeping the notebook's shortcuts away from the panel's controls."""

import anywidget

from workbench.ui.parts import show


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
