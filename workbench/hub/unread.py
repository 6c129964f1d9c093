"""The files of a checkpoint that could change its answers, and that nothing here reads."""

from fnmatch import fnmatch

from workbench.hub.reading import Checkpoint

# Stages that another library runs after or around the model, by a file that tells of each.
_STAGES = {
    "model_head.pkl": (
        "This is a SetFit model, and its classifier, model_head.pkl, is left out: a pickle can run code, so it is "
        "never opened. Outputs end at the embedding. Give that to the head, normalized if config_setfit.json says so."
    ),
    "language_model/*": "The n-gram model in language_model/ is left out, so texts are decoded without it.",
    "custom_generate/*": "The checkpoint's custom_generate/ runs only with trust_remote_code, and never in ONNX.",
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


def notes_on_files(checkpoint: Checkpoint) -> list[str]:
    files = checkpoint.files()
    notes = [note for pattern, note in _STAGES.items() if any(fnmatch(file, pattern) for file in files)]
    suspects = [file for file in files if "/" not in file and _matches(file, _SUSPECT)]
    if unread := [file for file in suspects if not _matches(file, (*_READ, *_IRRELEVANT, *_STAGES))]:
        named = ", ".join(unread[:5]) + (f" and {len(unread) - 5} more" if unread[5:] else "")
        notes.append(f"Nothing here reads the checkpoint's {named}, so whatever that adds to the model is left out.")
    return notes


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)
