"""Two ragged samples for each task, one to check on and one to calibrate on. README.md says where they are from."""

import io
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from workbench.data.readers import read_inputs
from workbench.errors import BadArgument
from workbench.models.loading import Subject
from workbench.records import BUILT_IN_SAMPLE
from workbench.tasks import Task, takes_text_and_image, task_of, vocabulary_size

FOLDER, NAME = Path(__file__).parent, BUILT_IN_SAMPLE


def for_subject(subject: Subject, longest: int, calibration: bool = False) -> tuple[str, Any]:
    """The task's sample and its name; or a second one, to calibrate on. With no processor, seeded random tensors."""
    task = subject.task
    if task.takes == "tensors" or subject.processor is None:
        rows = 16 if task.takes_text and not task.generates else 4
        longest = min(longest // 2 if task.generates else longest, 128)
        lengths = [max(1, longest * 2 // (2 + i)) for i in range(rows)]
        return "random tensors", random_inputs(subject.model, lengths, seed=int(calibration))
    if task.sample is None:
        return NAME, photographs() if calibration else pictures()
    inputs = for_task(task, FOLDER / "calibration" if calibration else FOLDER)
    return NAME, inputs[:4] if task.generates and not calibration else inputs


def for_task(task: Task, folder: Path = FOLDER) -> list[Any]:
    """Its texts, pairs or clips."""
    columns = ("question", "passage") if task.takes == "pairs" else ()
    return [item for file in sorted(folder.glob(task.sample or "")) for item in read_inputs(file, *columns)]


def random_inputs(
    model: PreTrainedModel, lengths: list[int], always_masked: bool = False, seed: int = 0
) -> dict[str, Tensor]:
    """Seeded inputs with a row for each length, which counts tokens, or for a waveform fiftieths of a second."""
    config, name, rows = model.config, model.main_input_name, len(lengths)
    if takes_text_and_image(type(model)):
        text = random_tokens(getattr(config, "text_config", config), lengths, seed=seed)
        return text | {"pixel_values": _noise(seed, rows, *_image_shape(getattr(config, "vision_config", config)))}
    if name == "input_ids":
        return random_tokens(config, lengths, left=task_of(model).continues_prompt, seed=seed)
    if name == "pixel_values":
        return {name: _noise(seed, rows, *_image_shape(getattr(config, "vision_config", config)))}
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return {name: _noise(seed, rows, config.num_mel_bins, 2 * config.max_source_positions)}
    if name != "input_values" or not hasattr(config, "conv_stride"):
        raise BadArgument(f"There is no built-in sample for {type(model).__name__}. Give inputs as a dict of tensors.")
    ends = 320 * (torch.tensor(lengths)[:, None] + 1)
    batch = {name: _noise(seed, rows, int(ends.max()))}
    if always_masked or getattr(config, "feat_extract_norm", None) == "layer":  # the others are trained with no mask
        batch["attention_mask"] = (torch.arange(int(ends.max())) < ends).long()
    return batch


def random_tokens(config: PreTrainedConfig, lengths: list[int], left: bool = False, seed: int = 0) -> dict[str, Tensor]:
    """Seeded rows of these lengths, padded on the right or the left. SigLIP's all have the longest, as its texts do."""
    lengths = [max(lengths)] * len(lengths) if config.model_type == "siglip_text_model" else lengths
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    vocabulary = vocabulary_size(config)
    ids = torch.randint(vocabulary, mask.shape, generator=torch.Generator().manual_seed(seed))
    is_clip, end = config.model_type == "clip_text_model", getattr(config, "eos_token_id", -1)
    if isinstance(end, int) and (is_clip or (config.is_encoder_decoder and 0 <= end < vocabulary)):
        # Their heads pool at the one end token of each row.
        end = end if not is_clip or 2 < end < vocabulary else vocabulary - 1  # older CLIP configs mean the largest id
        ids[ids == end] = end - 1 if end else 1
        ids[torch.arange(len(lengths)), torch.tensor(lengths) - 1] = end
    ids = ids.where(mask, getattr(config, "pad_token_id", None) or 0)
    if left:
        ids, mask = torch.stack([row.roll(len(row) - n) for row, n in zip(ids, lengths, strict=True)]), mask.flip(1)
    return {"input_ids": ids, "attention_mask": mask.long()}


def _noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _image_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    size = getattr(config, "image_size", 224)
    return getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size))


def photographs() -> list[Any]:
    """Crops of the two that come with scikit-learn, of a temple and of a flower: each one whole, and ever closer."""
    from PIL import Image

    folder = Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/images")))
    boxes = [(0, 0, 640, 427), (60, 40, 400, 380), (380, 160, 640, 420), (220, 130, 380, 290)]
    wholes = [Image.open(io.BytesIO((folder / name).read_bytes())) for name in ("china.jpg", "flower.jpg")]
    return [whole.crop(box) for box in boxes for whole in wholes]


def pictures() -> list[Any]:
    """Views of the Mandelbrot set, ever closer, which have edges and textures at every scale."""
    from PIL import Image, ImageOps

    (x, y), colours = (-0.7436, 0.1318), ("navy", "darkgreen", "maroon", "indigo")
    views = [(x - 2**-i, y - 2**-i, x + 2**-i, y + 2**-i) for i in range(8)]
    greys = [ImageOps.equalize(Image.effect_mandelbrot((256, 256), view, 200)) for view in views]
    return [ImageOps.colorize(grey, colours[i % 4], "gold") for i, grey in enumerate(greys)]
