"""The files of a checkpoint that could change its answers, and that nothing here reads."""

from fnmatch import fnmatch

from workbench.errors import Unsupported
from workbench.hub.reading import Checkpoint

# Stages that another library runs after the model, by a file that tells of each: what it is, and what works without it.
_STAGES = {
    "model_head.pkl": (
        "is a SetFit model, whose classifier, model_head.pkl, is never opened, because a pickle can run code. To work "
        "on its embedder alone, give SentenceTransformer({name!r})."
    ),
    "language_model/*": (
        "decodes with the n-gram model in language_model/, which is not followed here. To work on the model without "
        "it, give wb.load(AutoModelForCTC.from_pretrained({name!r}), Wav2Vec2Processor.from_pretrained({name!r}))."
    ),
}
_SUSPECT = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.pkl", "*.joblib", "*.npy", "*.npz", "*config*.json")
_READ = (
    *("config.json", "generation_config*.json", "tokenizer_config.json", "*processor_config.json"),
    *("model*.safetensors", "pytorch_model*.bin", "adapter_config.json", "adapter_model.*"),
    *("config_sentence_transformers.json", "sentence_*_config.json", "config_setfit.json"),
)
_IRRELEVANT = (  # the state of a training, and the same weights for other runtimes
    *("training_args.bin", "optimizer*", "scheduler.*", "scaler.pt", "rng_state*", "data_config.json"),
    *("openvino*", "ggml*", "consolidated*", "ort_config.json", "quantize_config.json"),
)


def refuse_later_stages(checkpoint: Checkpoint) -> None:
    """Raise `Unsupported` if the checkpoint's answers come from a stage that would be left out."""
    for pattern, reason in _STAGES.items():
        if any(fnmatch(file, pattern) for file in checkpoint.files()):
            raise Unsupported(f"{checkpoint.name} {reason.format(name=checkpoint.name)}")


def notes_on_files(checkpoint: Checkpoint) -> list[str]:
    files, notes = checkpoint.files(), []
    if any(file.startswith("custom_generate/") for file in files):
        notes.append("As in transformers, the checkpoint's custom_generate/ runs only with trust_remote_code.")
    suspects = [file for file in files if "/" not in file and _matches(file, _SUSPECT)]
    if unread := [file for file in suspects if not _matches(file, (*_READ, *_IRRELEVANT))]:
        named = ", ".join(unread[:5]) + (f" and {len(unread) - 5} more" if unread[5:] else "")
        notes.append(f"The checkpoint also holds {named}, which neither transformers nor the workbench reads.")
    return notes


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)
