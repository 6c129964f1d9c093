"""The folder of a generator that runs on our own kernels and our own search."""

import json
import runpy

import pytest
import soundfile
import torch
from folders import printed, run
from searches import ON_OUR_KERNELS, prompts
from small_models import GENERATORS, OTHER_GENERATORS, generator, word_tokenizer
from small_speech import save_whisper, sound

import workbench as wb
from workbench.models.loading import load_partial
from workbench.optimizations.jagged import JAGGED, saving
from workbench.runtime.pipelines.generation import Generate

pytestmark = [*ON_OUR_KERNELS, pytest.mark.filterwarnings("ignore:Speech may be missing")]
TEXTS = ["The soup was cold.", "thanks", "could you send me the invoice"]
CHAT = [{"role": "user", "content": "the ferry"}, {"role": "assistant", "content": "thanks"}]
CHAT.append({"role": "user", "content": "the soup"})


def subject_of(kind):
    tokenizer = word_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    if kind == "llama":
        tokenizer.chat_template = "{% for m in messages %}< {{ m.content }} > {% endfor %}$"
    return wb.load(generator(kind, vocab_size=len(tokenizer)), processor=tokenizer, device="cpu")


def saved(subject, name, folder, inputs=TEXTS, **generate):
    """Whichever wins, that variant is saved."""
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("workbench.measure.timing.BUDGET_S", 0)
        patch.setattr("workbench.runs.trial._profile", lambda _: ())
        best = wb.optimize(subject, inputs, max_drop=0.99, optimizations=[name], generate=generate)
        return best.save(folder / "out", name=name)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    subject = subject_of("llama")
    return subject, saved(subject, "jagged", tmp_path_factory.mktemp("chat"), ban_words=["the"])


def test_a_chat_model_writes_generates_text_with_no_torch(chat):
    subject, folder = chat
    assert "torch" not in (folder / "requirements.txt").read_text()
    [answer] = run(folder, "--max-new-tokens", "9", json.dumps(CHAT))
    batch = subject.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    banned = [[subject.tokenizer.convert_tokens_to_ids("the")]]
    tokens = subject.model.generate(**batch, max_new_tokens=9, bad_words_ids=banned)[0, batch["input_ids"].shape[1] :]
    assert answer["text"].split() == subject.tokenizer.backend_tokenizer.decode(tokens.tolist()).split() != []


def test_it_streams_and_a_seed_gives_one_text_in_any_batch(chat):
    script, loaded = runpy.run_path(str(chat[1] / "run.py")), wb.Optimized.load(chat[1])
    drawn = {"temperature": 1.5, "top_p": 0.95, "seed": 3}
    texts = [answer["text"] for answer in script["answers"](TEXTS, **drawn)]
    assert texts == [answer["text"] for answer in loaded.predict(TEXTS, **drawn)]
    assert texts[1] == "".join(pieces := list(script["stream"](TEXTS[1], **drawn))) and len(pieces) > 1
    assert texts[1] not in (script["answer"](TEXTS[1], **other)["text"] for other in ({}, drawn | {"seed": 4}))
    assert script["answer"](TEXTS[1], temperature=0)["text"] == "".join(loaded.stream(TEXTS[1]))
    options = ["--stream", "--temperature", "1.5", "--top-p=0.95", "--seed", "3"]
    assert printed(chat[1], *options, piped="\n".join(TEXTS).encode()).splitlines() == texts
    with pytest.raises(ValueError, match="top_p must be a number from 0 to 1"):
        script["stream"](TEXTS[0], top_p=7)
    assert script["main"](["--seed", "x", "thanks"]) == 2 == script["main"](["--stream", '[{"role": 1}]'])


def test_a_stream_never_splits_a_character():
    pipeline = Generate.__new__(Generate)
    decode = staticmethod(lambda tokens: bytes(tokens).decode(errors="replace"))
    pipeline.settings, pipeline.tokenizing = (
        {"end_tokens": [0]},
        type("", (), {"tokenizer": type("", (), {"decode": decode})}),
    )
    assert list(pipeline._pieces(iter("é 😀 ".encode() + b"\0a"))) == ["é", " 😀", " "]


@pytest.mark.parametrize("kind", ["flan-t5", "llama"])
def test_int8_gives_the_same_bits_in_the_folder_when_loaded_and_when_saved_again(kind, tmp_path):
    folder = saved(subject_of(kind), "jagged:int8", tmp_path, num_beams=2)
    loaded, script = wb.Optimized.load(folder), runpy.run_path(str(folder / "run.py"))
    again = wb.Optimized.load(loaded.save(tmp_path / "again"))
    assert script["answers"](TEXTS) == loaded.predict(TEXTS) == again.predict(TEXTS)
    assert "int8 kernels" in script["MODEL"].load().backend.describe()
    generators = script["MODEL"].load().backend._generator(), loaded.model.generate.generator()
    logits = []
    for each in generators:
        steps = each.start(each.encode([[5, 6, 7]]) if kind == "flan-t5" else 1)
        steps.feed([[8, 9]])
        steps.feed([[10]])
        logits.append(steps.logits().values.tobytes())
    assert logits[0] == logits[1]


@pytest.mark.parametrize("kind", [*GENERATORS, *OTHER_GENERATORS])
def test_each_family_comes_back_whole_from_its_lists(kind, tmp_path):
    model = generator(kind)
    model._keys_to_ignore_on_save = set()  # Marian's table of positions is random here
    JAGGED.save(wb.jagged.substitute(model), tmp_path)
    saving.without_matrices(model).save_pretrained(tmp_path / "original", variant="rest")
    restored = JAGGED.load(tmp_path, lambda: load_partial(tmp_path / "original", "rest", model.device), model.device)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert restored.generate(**prompts(model)).tolist() == model.generate(**prompts(model)).tolist()


def test_a_setting_that_our_search_lacks_keeps_the_workbench(tmp_path, unproved):
    folder = saved(subject_of("t5"), "jagged", tmp_path, sequence_bias=[[[20], 9.0]])
    assert "torch" in (folder / "requirements.txt").read_text()
    with pytest.raises(ValueError, match="cannot sample"):
        wb.Optimized.load(folder).predict(TEXTS, seed=1)


@pytest.mark.parametrize("name", ["jagged", "jagged:int8"])
def test_whisper_writes_subtitles_with_no_torch(name, tmp_path):
    subject = wb.load(save_whisper(tmp_path / "whisper"), device="cpu")
    soundfile.write(recording := tmp_path / "a.wav", sound(2.5), 16000)
    folder = saved(subject, name, tmp_path, [sound(0.3)], max_new_tokens=12)
    loaded = wb.Optimized.load(folder)
    transcript = wb.jagged.transcribe(loaded.model, loaded.processor, recording, "fr", max_new_tokens=12)
    assert loaded.predict([recording], language="fr")[0]["text"] == transcript.text
    subtitles = printed(folder, "--vtt", "--language", "fr", recording)
    assert subtitles.startswith("WEBVTT") and all(f"\n{each.text}\n" in subtitles for each in transcript.segments)
    assert transcript.segments
