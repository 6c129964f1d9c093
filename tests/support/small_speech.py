"""A small random Whisper with a processor, whose window lasts one second, and sounds for it to hear."""

import numpy as np
import torch
import transformers
from small_models import shaken
from tokenizers.pre_tokenizers import ByteLevel

_SPECIAL = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "startofprev", "notimestamps"]


def save_whisper(folder):
    letters = sorted(ByteLevel.alphabet())
    tokenizer = transformers.WhisperTokenizer(vocab={letter: i for i, letter in enumerate(letters)}, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in _SPECIAL[1:]]})
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in _SPECIAL}
    end, first_timestamp = ids["endoftext"], ids["notimestamps"] + 1
    special = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end, "decoder_start_token_id": end + 1}
    sizes = {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 40}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=first_timestamp + 51, **special, **sizes)
    model = shaken(transformers.WhisperForConditionalGeneration(config), 0.3)
    with torch.no_grad():  # so that some windows end by themselves
        model.model.decoder.layer_norm.bias += 0.5 * model.proj_out.weight[end]
    words = [letters.index(letter) for letter in "Ġabcdefghijklmnopqrstuvwxyz"]
    model.generation_config = transformers.GenerationConfig(
        **special,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "fr")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        is_multilingual=True,
        max_length=8,
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        max_initial_timestamp_index=5,
        suppress_tokens=[token for token in range(first_timestamp - 1) if token not in (*words, end)],
    )
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(16, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    return str(folder)


def sound(seconds, seed=0):
    """Tones that change every tenth of a second, with the loudest last: the features of all are scaled by that."""
    random, count = np.random.default_rng(seed), round(16000 * seconds)
    hertz, level = (random.uniform(*ends, count // 1600 + 1).repeat(1600)[:count] for ends in ((90, 7000), (0, 0.01)))
    level[-1000:] = 0.9
    return (level * np.sin(2 * np.pi * hertz.cumsum() / 16000)).astype(np.float32)


def own_generate(subject, wave, prompt=None, **settings):
    """The text and the segments, by the calls that transformers documents."""
    processor = subject.processor
    whole = {"truncation": False, "padding": "longest"} if len(wave) > processor.feature_extractor.n_samples else {}
    features = processor(wave, sampling_rate=16000, return_tensors="pt", **whole).input_features
    settings |= {"prompt_ids": processor.get_prompt_ids(prompt, "pt")} if prompt else {}
    found = subject.model.generate(features, return_timestamps=True, return_segments=True, **settings)
    first, seconds = subject.model.generation_config.no_timestamps_token_id + 1, len(wave) / 16000

    def text(tokens):
        return processor.decode(tokens[tokens < first], skip_special_tokens=True).strip()

    segments = [
        (*(min(round(float(each[edge]), 2), seconds) for edge in ("start", "end")), text(each["tokens"]))
        for each in found["segments"][0]
    ]
    return text(found["sequences"][0]), [segment for segment in segments if segment[2]]
