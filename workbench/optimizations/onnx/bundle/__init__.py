"""A folder to ship: an exported model, with a script from raw inputs to answers that needs no torch or transformers."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from workbench.data import samples
from workbench.data.transcripts import long_form_of
from workbench.errors import BadArgument, Unsupported
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.optimizations.onnx.bundle.script import scripts
from workbench.optimizations.onnx.bundle.tokenizing import plain_tokenizer, text_reading
from workbench.optimizations.onnx.runners import CUDA_OPTIONS

FORMAT, MANIFEST, MODEL = 1, "bundle.json", "model.onnx"
_EXAMPLE_S = 600
# The part that run.py is made from, by a task's name and input.
_PARTS = {
    ("feature-extraction", "text"): "embed",
    ("text-classification", "pairs"): "rerank",
    ("text-classification", "text"): "classify",
    ("token-classification", "text"): "tag",
    ("question-answering", "pairs"): "answer_question",
    ("fill-mask", "text"): "fill_mask",
    ("text2text-generation", "text"): "generate",
    ("text-generation", "text"): "generate",
    ("automatic-speech-recognition", "audio"): "transcribe",
}


@dataclass(frozen=True)
class Bundle:
    """All but the model's own file."""

    files: Mapping[str, bytes]
    example: str | None = None  # an input. None where there is no script, and `notes` say why.
    notes: tuple[str, ...] = ()

    def write(self, folder: Path) -> None:
        """The model must be there, since the example's output is what the script prints, in a process of its own."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        if self.example is None:
            return
        command = [sys.executable, "-B", "run.py", self.example]
        try:
            ran = subprocess.run(command, cwd=folder, capture_output=True, timeout=_EXAMPLE_S, stdin=subprocess.DEVNULL)
        except subprocess.TimeoutExpired:
            raise Unsupported(f"The bundle's run.py did not finish its example in {_EXAMPLE_S} s.") from None
        if ran.returncode:
            said = (ran.stdout or ran.stderr).decode(errors="replace").strip().rpartition("\n")[2]
            raise Unsupported(f"The bundle's run.py fails on its example: {said[:300]}")
        example = {"format": FORMAT, "arguments": [self.example], "output": json.loads(ran.stdout)}
        (folder / "example.json").write_bytes(_json(example))
        names = sorted([*self.files, "example.json", *(file.name for file in folder.glob(f"{MODEL}*"))])
        about = json.loads(self.files[MANIFEST]) | {"files": names}
        (folder / MANIFEST).write_bytes(_json(about))


def written_in(folder: Path) -> list[str]:
    """The files of a folder that its manifest lists as a bundle's."""
    if not (folder / MANIFEST).is_file():
        return []
    try:
        names = json.loads((folder / MANIFEST).read_bytes())["files"]
        return [entry.name for entry in folder.iterdir() if entry.name in names and entry.is_file()]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BadArgument(f"{folder / MANIFEST} is damaged, or is not a bundle's. Choose another folder.") from error


def plan(
    subject: Subject,
    decoding: Decoding | None,
    max_length: int | None = None,
    chat_template: bool = True,
    model: str = MODEL,
    provider: str = "CPUExecutionProvider",
) -> Bundle:
    """`model` is the file's path from the folder. Texts are truncated to `max_length`, or else the model's limit."""
    task = subject.task
    part = "embed" if subject.sentences.pooling else _PARTS.get((task.name, task.takes))
    if part is None or (part == "transcribe" and not task.generates):
        raise Unsupported(
            f"A bundle is for a model that takes texts, or for Whisper, and {subject.name} is for {task.name} on "
            f"{task.takes}. Export it as one .onnx file, and feed that what its processor gives."
        )
    if subject.tokenizer is None:
        raise BadArgument(f"{subject.name} has no tokenizer to ship. Pass one to wb.load(model, processor=...).")
    files, notes, packages = dict[str, bytes](), list[str](), ["onnxruntime", "tokenizers", "numpy"]
    if part == "transcribe":
        assert decoding
        tokenizer, config, example = plain_tokenizer(subject.tokenizer), _of_whisper(subject, decoding), "example.flac"
        files[example] = (samples.FOLDER / "fixed.flac").read_bytes()
        packages += ["av", "soxr"]
    else:
        tokenizer, config, notes = text_reading(subject, decoding, max_length, chat_template)
        config, example = config | _of_answers(subject, decoding, part), _example(subject, part)
    if part in ("tag", "answer_question"):  # they read a long text in windows
        config["window"] = tokenizer.truncation and tokenizer.truncation["max_length"]
        tokenizer.no_truncation()
    if part == "embed" and not subject.sentences.pooling:
        notes.append(f"{subject.name} names no pooling, so run.py prints an embedding for each token.")
    if config.get("prompts"):
        notes.append(f"The model has the prompts {', '.join(config['prompts'])}. Choose one with run.py --prompt-name.")
    if part == "rerank" and not (subject.sentences.activation or config["activation"]):
        notes.append("run.py prints this regression's own value, as pipeline() does. CrossEncoder adds a sigmoid.")
    config |= {"split_special_tokens": tokenizer.encode_special_tokens, "notes": subject.sentences.notes}

    pins = [f"{name}=={import_module(name).__version__}" for name in packages]
    runtime = {"model": model, "provider": provider, "options": {}}
    if provider.startswith("CUDA"):
        pins[0], runtime["options"] = pins[0].replace("==", "-gpu[cuda,cudnn]=="), CUDA_OPTIONS
    files |= {name: text.encode() for name, text in scripts(part).items()}
    files |= {"tokenizer.json": tokenizer.to_str().encode(), "requirements.txt": "\n".join([*pins, ""]).encode()}
    files[MANIFEST] = _json({"format": FORMAT, "task": task.name, **runtime, **config})
    return Bundle(files, example, tuple(notes))


def _of_whisper(subject: Subject, decoding: Decoding) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert decoding.whisper
    settings, codes = decoding.settings, decoding.whisper.languages or ["en"] * decoding.whisper.english_only
    starts = {code: long_form_of(subject, decoding, settings | {"language": code}).start for code in codes}
    return {
        "long_form": asdict(long_form_of(subject, decoding, settings)),
        "languages": starts,
        "language_codes": TO_LANGUAGE_CODE,
    }


def _of_answers(subject: Subject, decoding: Decoding | None, part: str) -> dict[str, Any]:
    """What the script needs to put the model's outputs in words."""
    config = subject.model.config
    if decoding:
        about = {"end_tokens": decoding.end_tokens, "forces_end": "forced_eos_token_id" in decoding.settings}
        return about | {"continues_prompt": subject.task.continues_prompt}
    if part == "fill_mask":
        return {"mask_token": subject.tokenizer.mask_token}
    if part == "embed":  # the file's pooling can leave out the default prompt, but no other
        return {"prompts": dict(subject.sentences.prompts) if subject.sentences.pools_prompt else {}}
    if part not in ("classify", "rerank", "tag"):
        return {}
    is_yes_or_no = config.problem_type == "multi_label_classification" or config.num_labels == 1
    is_final = subject.sentences.activation or config.problem_type == "regression"
    activation = None if is_final else "sigmoid" if is_yes_or_no else "softmax"
    labels = [config.id2label[number] for number in range(config.num_labels)]
    return {"labels": labels, **({} if part == "tag" else {"activation": activation})}


def _example(subject: Subject, part: str) -> str:
    if subject.task.takes == "pairs":
        return "When does the ferry leave? | The ferry leaves at seven."
    return f"The ferry leaves at {subject.tokenizer.mask_token if part == 'fill_mask' else 'seven'}."


def _json(value: Mapping[str, Any]) -> bytes:
    """A line for each key."""
    lines = (f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
