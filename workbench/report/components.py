"""What the runs of the Kernel and Tensorizer tabs share. Each checks and times one component, and no whole model."""

from dataclasses import dataclass
from typing import ClassVar

from workbench.report.phrases import Headline


@dataclass(frozen=True, repr=False, kw_only=True)
class ComponentRun:
    TAB: ClassVar[str]
    TEMPLATE: ClassVar[str]  # its macro `table` shows the run's figures

    model: str  # the operator's name, or that of the model whose tokenizer ran
    inputs: str  # their sizes in words
    hardware: str
    created: str = ""
    versions: dict[str, str] | None = None
    notes: tuple[str, ...] = ()
    complete: bool = True
    noisy: bool = False

    def summary(self) -> tuple[Headline, list[str]]:
        """The headline, and the sentences of the verdict."""
        raise NotImplementedError
