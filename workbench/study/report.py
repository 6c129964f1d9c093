"""What a comparison found, as plain data that is saved as JSON."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import BadArgument
from workbench.files import staged
from workbench.measure.findings import ExportedFile, Parity, Status
from workbench.study import verdict, views

FORMAT = 1
BASELINE = "baseline"


@dataclass(frozen=True)
class Result:
    """One variant. Times are for one batch; the speed-up is None until a round has been timed."""

    name: str
    status: Status
    reason: str
    ran: str = ""  # what really ran: kernels, provider, layers
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    latency_ms: float | None = None
    latency_interval_ms: tuple[float, float] | None = None
    device_ms: float | None = None  # between CUDA events
    rounds_ms: tuple[float, ...] = ()
    conversion_s: float | None = None
    first_call_ms: float | None = None
    parity: Parity = field(default_factory=Parity)
    file: ExportedFile | None = None

    @property
    def kept_parity(self) -> bool:
        return self.status in ("match", "close")


@dataclass(frozen=True)
class InputSummary:
    source: str
    count: int
    batches: int
    batch_size: int
    padding: float | None  # the share of positions
    truncated: int


@dataclass(frozen=True, repr=False)
class Report:
    """`report["jagged"]` is that variant's result, and `report["baseline"]` the untouched model's."""

    model: str
    task: str
    device: str
    dtype: str
    hardware: str
    versions: dict[str, str]
    created: str
    inputs: InputSummary
    generate: dict[str, Any] | None
    results: tuple[Result, ...]
    sorted_baseline: Result | None = None  # the untouched model on batches sorted by length; only its time is taken
    notes: tuple[str, ...] = ()
    complete: bool = True  # False while the run goes on, and if it was stopped

    def __getitem__(self, name: str) -> Result:
        for result in self.results:
            if result.name == name:
                return result
        raise KeyError(f"No result is named {name!r}. There are: {', '.join(result.name for result in self)}.")

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __contains__(self, name: object) -> bool:
        return any(result.name == name for result in self)

    @property
    def verdict(self) -> str:
        """The findings in one sentence."""
        return verdict.sentence(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        path = Path(path).expanduser()
        check_destination(path)
        data = {"format": FORMAT, "verdict": self.verdict, **asdict(self)}
        with staged(path) as draft:
            draft.write_text(json.dumps(data, allow_nan=False, indent=1) + "\n", encoding="utf-8")
        return path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        from pydantic import TypeAdapter, ValidationError

        try:
            data = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise BadArgument(f"Cannot read {path}: {error.strerror}.") from error
        except ValueError as error:
            raise BadArgument(f"{path} is not a saved report, or is damaged: {error}.") from error
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise BadArgument(f"{path} is not a saved report: it has no format number.")
        if data["format"] > FORMAT:
            raise BadArgument(f"{path} has format {data['format']}, newer than {FORMAT}. Upgrade the workbench.")
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise BadArgument(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return views.as_html(self)


def check_destination(path: Path) -> None:
    if path.suffix.lower() != ".json":
        raise BadArgument(f"A report is saved as JSON, so {path} must end in .json.")
    if not path.parent.is_dir():
        raise BadArgument(f"Cannot write {path}: the folder {path.parent} does not exist.")
