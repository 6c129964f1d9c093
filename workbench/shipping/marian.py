"""Marian's SentencePiece tokenizer for the `tokenizers` package, which transformers has no converter for."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from workbench.errors import Unsupported

NOTE = "Marian's tokenizer was converted. Words with characters that its source language lacks may split otherwise."
ADVICE = "Tokenize with transformers, and call the model with the tensors."
_LAST_RESORT = -1000.0  # the score of a piece that only the target language has


def converted(marian: Any) -> Tokenizer:
    """The pieces are scored by the source language's model, and numbered by the vocabulary that both share."""
    from sentencepiece import sentencepiece_model_pb2

    source = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    source.ParseFromString(Path(marian.spm_files[0]).read_bytes())
    pieces = sorted(marian.encoder, key=marian.encoder.get)
    is_unigram = source.trainer_spec.model_type == source.trainer_spec.UNIGRAM
    if marian.separate_vocabs or not is_unigram or marian.encoder[pieces[-1]] != len(pieces) - 1:
        raise Unsupported(
            "Only a Marian tokenizer with a unigram model and one shared vocabulary can run without transformers. "
            + ADVICE
        )
    scores = {each.piece: each.score for each in source.pieces if each.type == each.NORMAL}
    vocabulary = [(piece, scores.get(piece, _LAST_RESORT)) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, marian.unk_token_id))
    table = source.normalizer_spec.precompiled_charsmap
    spaces = normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.normalizer = normalizers.Sequence([*([normalizers.Precompiled(table)] if table else []), *spaces])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    end = marian.eos_token
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, marian.eos_token_id)])
    tokenizer.add_special_tokens(marian.all_special_tokens)
    tokenizer.add_tokens([AddedToken(code, normalized=False) for code in marian.supported_language_codes])
    return tokenizer
