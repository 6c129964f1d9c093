"""A small chat model on a CPU beside llama.cpp, CTranslate2 and transformers, each in its own process.

llama.cpp must be built for this CPU, as `pip install llama-cpp-python gguf` does. conda-forge's build is far slower.
"""

import argparse
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import announce, matmul_share, ratio, target
from processes import Contestant, Processes, memory_speed
from transformers import logging

import workbench as wb
from workbench.data.samples import FOLDER
from workbench.kernels import machine
from workbench.measure.parity.teacher_forcing import follow
from workbench.models.generation import decoding_of
from workbench.optimizations.jagged.generator import step_bytes
from workbench.units import duration, size_text

BASELINE, LLAMA, LOSSLESS, INT8 = "transformers fp32", "llama.cpp Q8_0", "jagged fp32", "jagged int8"
CONTESTANTS = (BASELINE, "CTranslate2 int8", LLAMA, LOSSLESS, INT8)
PROMPT, NEW, ANSWER = 256, 32, 64  # tokens: of the timed prompt, timed after it, and in each answer that is compared
Answers = list[tuple[list[int], list[int]]]  # prompts, and what float32 writes for each
Write = Callable[[list[int], int], object]  # so many greedy tokens after a prompt
Tops = Callable[[list[int], list[int]], list[int]]  # the best token at each step of an answer that it is made to follow


def on_torch(model: Any) -> tuple[Write, Tops]:
    def write(ids: list[int], count: int) -> object:
        return model.generate(torch.tensor([ids]), max_new_tokens=count, min_new_tokens=count, do_sample=False)

    def tops(ids: list[int], answer: list[int]) -> list[int]:
        decoding, batch = decoding_of(model, {"max_new_tokens": len(answer)}), {"input_ids": torch.tensor([ids])}
        return follow(model, decoding, batch, [answer])[0].best_tokens[:, 0].tolist()

    return write, tops


def write_gguf(model: Any, path: Path) -> None:
    """As llama.cpp's own converter writes Q8_0 for a Llama, but with no tokenizer."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    for name, value in sizes.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns neighbouring values, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def on_llama_cpp(model: Any, folder: Path) -> tuple[Write, Tops]:
    """Through its C interface, with its default settings, as `llama-bench` runs it."""
    import llama_cpp as llama
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    write_gguf(model, path := folder / "model.gguf")
    llama.llama_backend_init()
    options, vocabulary = llama.llama_context_default_params(), model.config.vocab_size
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    weights = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    context = llama.llama_init_from_model(weights, options)

    def step(ids: list[int], is_first: bool = False) -> int:
        if is_first:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        if llama.llama_decode(context, llama.llama_batch_get_one(fed := (ctypes.c_int32 * len(ids))(*ids), len(fed))):
            raise RuntimeError("llama_decode failed.")
        return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).argmax())

    def write(ids: list[int], count: int) -> None:
        token = step(ids, True)
        for _ in range(count - 1):
            token = step([token])

    return write, lambda ids, answer: [step(ids, True), *(step([token]) for token in answer[:-1])]


def on_ctranslate2(subject: Any, folder: Path) -> tuple[Write, None]:
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(subject.name).convert(str(folder / "ctranslate2"))
    peer = ctranslate2.Generator(converted, compute_type="int8", intra_threads=torch.get_num_threads())

    def write(ids: list[int], count: int) -> object:
        tokens = [subject.tokenizer.convert_ids_to_tokens(ids)]
        return peer.generate_batch(tokens, max_length=count, min_length=count, include_prompt_in_result=False)

    return write, None


def build(name: str, label: str, prompt: list[int], answers: Answers, folder: Path) -> Contestant:
    logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    subject, (tool, precision), outputs = wb.load(name, device="cpu"), label.split(), dict[str, float]()
    if tool == "jagged":
        fast = wb.jagged.substitute(subject, None if precision == "fp32" else precision)
        (write, tops), outputs["bytes"] = on_torch(fast), step_bytes(fast.generate.generator(), PROMPT + NEW // 2)
    elif tool == "transformers":
        write, tops = on_torch(subject.model)
    else:
        write, tops = on_llama_cpp(subject.model, folder) if label == LLAMA else on_ctranslate2(subject, folder)
    if tops and answers and precision != "fp32":
        outputs["kept"] = float(np.concatenate([np.equal(tops(*pair), pair[1]) for pair in answers]).mean())

    def seconds(count: int) -> float:
        start = time.perf_counter()
        write(prompt, count)
        return time.perf_counter() - start

    seconds(2)
    calls = {"prompt": [partial(seconds, 1)], "token": [lambda: (seconds(1 + NEW) - seconds(1)) / NEW]}
    return Contestant(calls, outputs, matmul_share if tool == "jagged" else None, times_itself=True)


def inputs_for(name: str, texts: list[str], count: int) -> tuple[list[int], Answers]:
    subject = wb.load(name, device="cpu")
    tokenizer, lossless, answers = subject.tokenizer, wb.jagged.substitute(subject) if count else None, []
    for text in texts[:count]:
        messages = [{"role": "user", "content": f"Explain this: {text}"}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert lossless
        written = lossless.generate(torch.tensor([ids]), max_new_tokens=ANSWER, do_sample=False)
        answers.append((ids, written[0, len(ids) :].tolist()))
    return tokenizer(" ".join(texts[:PROMPT]), truncation=True, max_length=PROMPT).input_ids, answers


def contest(processes: Processes, rounds: int) -> None:
    labels = [label for label in processes.outputs if label in CONTESTANTS]
    goals = {"prompt": [(INT8, LLAMA, 2.5)], "token": [(INT8, LLAMA, 1.1), (LOSSLESS, BASELINE, 4.5)]}
    for work, title in (("prompt", f"A prompt of {PROMPT} tokens"), ("token", f"Each of the {NEW} tokens after it")):
        times = processes.times(work, rounds, [*labels, *["memory"] * (work == "token")])
        seconds_a_byte = statistics.median(times.pop("memory", [0])) / 1e3
        print(f"\n{title}" + (f"; memory gave {size_text(int(1 / seconds_a_byte))} a second" if seconds_a_byte else ""))
        for label, samples in times.items():
            floor, read = "", processes.outputs[label].get("bytes")
            if read and work == "token":
                floor = f"floor {duration(1e3 * read * seconds_a_byte)}, for {size_text(read)}"
            elif read:
                floor = f"floor {duration(processes.floor_ms(label, work, times) or 0)}, in matmuls"
            gain = ratio(times, label, labels[0])[1] * (label != labels[0])
            print(f"  {label:20}{duration(statistics.median(samples)):>9} {gain:21}{floor}", flush=True)
        for goal in (goal for goal in goals[work] if set(goal[:2]) <= times.keys()):
            target(times, *goal)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of Llama's architecture")
    parser.add_argument("--texts", type=Path, default=FOLDER / "texts.txt", help="a text on each line")
    parser.add_argument("--answers", type=int, default=24, help="how many answers the top tokens are counted on")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--rounds", type=int, default=9, help="0 times nothing")
    arguments = parser.parse_args()
    announce(torch.device("cpu"))
    print(f"Instructions: {machine.host()}")
    timed, compared = inputs_for(arguments.model, list(wb.read_inputs(arguments.texts)), arguments.answers)
    with tempfile.TemporaryDirectory() as scratch:
        builders = {
            each: partial(build, arguments.model, each, timed, compared, Path(scratch)) for each in arguments.only
        }
        running = Processes(builders | {"memory": partial(memory_speed, "token")})
        for each, found in running.outputs.items():
            if "kept" in found:
                print(f"{each} keeps {found['kept']:.1%} of {sum(len(a) for _, a in compared):,} top tokens.")
        if arguments.rounds:
            contest(running, arguments.rounds)
        running.close()
