"""Whole recordings as a run's work. Each is read as it is transcribed, so its batch is the clip itself."""

import hashlib
from dataclasses import dataclass
from typing import Any

from workbench.data.batches import Workload, copied, place, rows_in, size_of
from workbench.data.preprocessing import media_name
from workbench.errors import wording
from workbench.models.loading import Subject
from workbench.runtime.audio import read_blocks
from workbench.tasks.tensors import token_mask


@dataclass(frozen=True, eq=False)
class Clip:
    name: str
    audio: Any  # a file or an array, as it was given
    seconds: float
    windows: int  # that the model needs for it


rows_in.register(Clip, lambda clip: 1)
size_of.register(Clip, lambda clip: clip.windows)
token_mask.register(Clip, lambda clip: None)
copied.register(Clip, lambda clip: clip)
place.register(Clip, lambda clip, device, dtype: clip)


class Recordings(Workload):
    """One clip in each batch, in the order that they were given."""

    def sort(self, batch_size: int) -> None:
        """A clip has no padding to lose."""

    def reversed_batch(self, index: int) -> Workload:
        names, keys = self.display_names[index : index + 1], self.keys[index : index + 1]
        return Recordings([self.batches[index]], names, keys=keys, sample=[self.number(index)])


def as_recordings(subject: Subject, by_number: dict[int, Any], always: bool) -> Recordings | None:
    """None if every clip fits in one window, unless `always`. No audio is kept."""
    extractor, clips, workload = subject.processor.feature_extractor, list[Any](), Recordings()
    for number, item in by_number.items():
        name, digest, samples = media_name("clip", number, item), hashlib.sha256(), 0
        for block in read_blocks(item, extractor.sampling_rate, name, workload.notes.append):
            digest.update(block.tobytes())
            samples += len(block)
        clips.append(Clip(name, item, samples / extractor.sampling_rate, -(-samples // extractor.n_samples)))
        workload.keys.append(digest.hexdigest()[:16])
        workload.display_names.append(name)
    if not always and max(map(size_of, clips)) == 1:
        return None
    how = wording("generate={'return_timestamps': False}", "Timestamps to Off")
    workload.notes.append(
        "Each recording is transcribed whole and by itself, with timestamps. Its time includes reading it. "
        f"For fixed windows in batches, set {how}."
    )
    workload.items = list(by_number.values())
    workload.fill(lambda rows: clips[rows[0]], 1)
    return workload
