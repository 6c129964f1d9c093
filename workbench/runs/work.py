"""What a run is asked to do: its settings, and the original model with the batches that it will take."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from workbench.data.batches import Workload, padding_share
from workbench.data.inputs import MOST_INPUTS, Sample, checked_sample, prepare, sample_size
from workbench.data.recordings import Recordings
from workbench.errors import BadArgument, count_of, flag, optional_count, optional_share
from workbench.measure.quality.labels import as_searches
from workbench.report.api import Capacity, Report
from workbench.runs.model_measurement import Original
from workbench.runs.recordings import OnRecordings, wants_whole_recordings
from workbench.units import counted


@dataclass(frozen=True)
class Progress:
    """`is_estimate` marks a warning before the long part of a run: of its time, or of a budget that it cannot meet."""

    message: str
    fraction: float
    report: Report | None
    is_estimate: bool = False
    capacity: Capacity | None = None  # so far, in a run of `capacity`, which has no report


Watch = Callable[[Progress], None]


def warn_of_long_runs(progress: Progress) -> None:
    """What a run does with its progress when nobody watches it."""
    if progress.is_estimate:
        print(f"workbench: {progress.message}", file=sys.stderr, flush=True)


@dataclass
class Settings:
    """These are `compare`'s arguments of the same names. Each is checked here, for every kind of run."""

    batch_size: int = 32
    max_length: int | None = None
    generate: Mapping[str, Any] | None = None
    threads: int | None = None
    budget_ms: float | None = None
    sample: Sample = "auto"
    max_drop: float | None = None
    sort: bool = False
    chat_template: bool = True

    def __post_init__(self) -> None:
        if (budget := self.budget_ms) is not None and not (isinstance(budget, Real) and 0 < budget < math.inf):
            raise BadArgument(f"budget_ms must be a number of milliseconds above 0, not {budget!r}.")
        self.budget_ms = budget and float(budget)
        self.batch_size = count_of("batch_size", self.batch_size)
        self.max_length = optional_count("max_length", self.max_length)
        self.threads = optional_count("threads", self.threads)
        self.sample = checked_sample(self.sample)
        self.max_drop = optional_share("max_drop", self.max_drop)
        self.sort = flag("sort", self.sort)
        self.chat_template = flag("chat_template", self.chat_template)


@dataclass(frozen=True)
class Work:
    original: Original
    workload: Workload
    settings: Settings

    @classmethod
    def prepare(cls, original: Original, inputs: Any, settings: Settings) -> "Work":
        subject, new_tokens = original.subject, original.decoding.new_tokens if original.decoding else 0
        most = sample_size(settings.sample, subject.task, 100 * settings.batch_size if settings.budget_ms else 0)
        labels, notes = getattr(inputs, "labels", None) if isinstance(inputs, list) else None, []
        if labels is not None and len(labels) != len(inputs):
            raise BadArgument(f"There are {len(labels)} labels for {len(inputs)} inputs. Read the file again.")
        if labels is not None and subject.task.answer == "embedding":
            inputs, labels, note = as_searches(subject.name, inputs, labels, most)
            most, notes = MOST_INPUTS, [note]
        form = settings.sort, settings.chat_template, wants_whole_recordings(original)
        workload = prepare(subject, inputs, settings.batch_size, settings.max_length, new_tokens, most, *form)
        workload.labels = labels
        if isinstance(workload, Recordings):
            original, settings = OnRecordings.instead_of(original), replace(settings, batch_size=1)
        workload.batches = list(map(original.prompted, workload.batches))
        if settings.sort and len(workload.batches) == 1 and padding_share(workload.batches):
            notes.append(
                "The inputs fit in one batch, so sorting removed no padding. Give more, or a smaller batch size."
            )
        if (distinct := len(set(workload.without_repeats().sample))) < len(workload.sample):
            notes.append(
                f"Quality is measured on {counted(distinct, 'distinct input')}. Repeats count only for the times."
            )
        workload.notes += notes
        return cls(original, workload, settings)

    @property
    def asked(self) -> dict[str, Any]:
        """The settings as a report records them."""
        return vars(self.settings) | {"generate": self.original.generate}
