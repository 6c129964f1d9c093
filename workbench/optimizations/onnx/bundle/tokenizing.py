"""A transformers tokenizer, with all that we put around a text, as one that the `tokenizers` package runs alone."""

from typing import Any

from tokenizers import Tokenizer, decoders

from workbench.data import chat
from workbench.data.inputs import prepare
from workbench.data.preprocessing import UNLIMITED, token_limit
from workbench.errors import Unsupported
from workbench.hub.reading import quiet
from workbench.models.anatomy.lowering import decoder_of
from workbench.models.generation import Decoding
from workbench.models.loading import Subject
from workbench.models.loading.sentences import CROSS_ENCODER
from workbench.optimizations.onnx.bundle import marian

_PROBES = ("The Café is OPEN,  isn't it?", "Straße № 7: 東京 ﬁn\t½", " Thanks!\n")
_MOST_WORDS = 10_000  # of the text that shows where inputs are cut
# transformers' `clean_up_tokenization_spaces` takes out the spaces of these.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def plain_tokenizer(tokenizer: Any) -> Tokenizer:
    """With no padding or truncation, and decoding as the original does."""
    if is_marian(tokenizer):
        plain = marian.converted(tokenizer)
    elif hasattr(tokenizer, "backend_tokenizer"):
        plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    else:
        raise Unsupported(
            f"{type(tokenizer).__name__} has no tokenizer.json, which a bundle needs to run without transformers. "
            "Export the model as one .onnx file, and tokenize with transformers."
        )
    plain.no_padding()
    plain.no_truncation()
    plain.encode_special_tokens = tokenizer.split_special_tokens  # tokenizer.json does not keep this
    ids = plain.encode("a . a , a ? a ! a", add_special_tokens=False).ids
    with quiet():
        cleans_up = plain.decode(ids) != tokenizer.decode(ids, skip_special_tokens=True)
    if plain.decoder and cleans_up:
        joined = (decoders.Replace(text, text.strip()) for text in _SPACED)
        plain.decoder = decoders.Sequence([plain.decoder, decoders.Fuse(), *joined])
    return plain


def is_marian(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MarianTokenizer"


def text_reading(
    subject: Subject, decoding: Decoding | None, max_length: int | None, chat_template: bool
) -> tuple[Tokenizer, dict[str, Any], list[str]]:
    """The tokenizer, the settings of run.py that go with it, and notes. They have given our batches on a probe."""
    own, config, notes = subject.sentences.tokenizer(subject.tokenizer), subject.model.config, list[str]()
    tokenizer, new_tokens = plain_tokenizer(own), decoding.new_tokens if decoding else 0
    is_chat = chat_template and chat.has_template(subject)
    prefix, suffix = chat.around_a_text(own) if is_chat else (subject.sentences.prompt, "")
    strips = is_chat and chat.render(own, " a\n", "a plain text") == f"{prefix}a{suffix}"
    notes += [marian.NOTE] * is_marian(own)
    if is_chat:
        notes.append(f"run.py puts each text in the chat template. To turn that off, set {chat.TURN_OFF}.")
    limit = token_limit(subject, max_length, new_tokens)
    if decoding and subject.task.continues_prompt and (longest := decoder_of(subject.model).longest):
        limit = min(limit, max(1, longest - new_tokens))  # a file may take fewer than the model has positions for
    if decoding and subject.task.continues_prompt and not new_tokens:  # then `max_length` counts the prompt
        limit = min(limit, decoding.settings["max_length"] - 1)
    if is_limited := limit < UNLIMITED // 2:
        tokenizer.enable_truncation(limit, direction="left" if is_chat else own.truncation_side)

    probes: list[Any] = [*_PROBES, " ".join(["soup", "and", "bread"] * (min(limit, _MOST_WORDS) // 3 + 2))]
    probes += [(probes[0], probes[1]), (probes[0], probes[-1])] if subject.task.takes == "pairs" else []
    probes += [" ".join(own.all_special_tokens[:3])] if own.split_special_tokens and own.all_special_tokens else []
    batches = prepare(subject, probes, 1, limit if is_limited else None, new_tokens, chat_template=is_chat).batches
    for probe, batch in zip(probes, batches, strict=True):
        first, second = (probe, None) if isinstance(probe, str) else probe
        text = prefix + (first.strip() if strips else first) + suffix
        found = tokenizer.encode(text, second, add_special_tokens=not is_chat)
        ours = {"input_ids": found.ids, "token_type_ids": found.type_ids}
        if any(ours[name] != batch[name][0].tolist() for name in ours.keys() & batch.keys()):
            raise Unsupported(
                f"{type(own).__name__} does more than its tokenizer.json, and gives other tokens for {probe!r:.60}. "
                "Export the model as one .onnx file, and tokenize with transformers."
            )

    pairs = "json" if subject.task.pools else "never"
    if subject.task.takes == "pairs" or subject.sentences.kind == CROSS_ENCODER:
        is_reranker = subject.sentences.kind == CROSS_ENCODER and config.num_labels == 1
        pairs = "often" if subject.task.pools and not is_reranker else "always"
    settings = {"prefix": prefix, "suffix": suffix, "strips": strips, "add_special_tokens": not is_chat, "pairs": pairs}
    return tokenizer, settings | {"token_types": "token_type_ids" in batches[0]}, notes
