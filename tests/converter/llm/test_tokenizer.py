"""The real engine gives the ids and the text that the `tokenizers` library gives."""

import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from onnx2mnn.converter.llm.tokenizer.writer import EngineTokenizer
from onnx2mnn.converter.llm.unsupported import NoEquivalent
from onnx2mnn.converter.llm.verification.probes import PROSE, TEXTS
from tests.converter.llm.vocabularies import (
    ENCODER_STYLES,
    SPECIAL,
    STYLES,
    byte_level,
    edited,
    in_style,
    sentencepiece,
    then_bytes,
)

PIECES = [
    *SPECIAL,
    *(
        "<think>",
        "<naïve▁one>",
        "<s",
        "s>",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "▁",
        "'s",
        "'LL",
        "'\u017f",
        "1",
        "234",
        "½",
    ),
    *("the", " the", "Type", "object", " ferry", " ferryman", "man", " dawn", "Hello", "Hell", "o", ".", "?!", "--"),
    *("é", "e\u0301", "ê\u0323", "\u212b", "\u1112\u1161\u11ab", "今天", "🙂", "\U00020000", "\U000f0100", "ﬁ", "É"),
    *("\x01", "\x02", "\x03", "\x05", "\x85", "\xa0", "\u2028", "\u200d", "\ufffd", "üüüüüüü", "typetypetypetype"),
]
CASED = r"[^\r\n\p{L}\p{N}]?+[\p{Lu}\p{Lt}]*[\p{Ll}\p{Lo}\p{M}]+|\p{Lu}++|[一-龥]+|\d{1,2}|\s+$|\s+(?=\S)"


def _with_normalised_tokens():
    def edit(document):
        for token in document["added_tokens"][:3]:
            token["normalized"] = True

    return edited(in_style("llama2"), edit)


def _split(*arguments, **settings):
    return lambda: byte_level(then_bytes(pre.Split(*arguments, **settings)))


OTHERS = {
    "metaspace": lambda: sentencepiece(pre.Metaspace()),
    "no prefix": lambda: sentencepiece(pre.Metaspace(prepend_scheme="never")),
    "first, split": lambda: sentencepiece(pre.Metaspace(prepend_scheme="first")),
    "unknown token": lambda: sentencepiece(pre.Metaspace(), normalizers.NFKC(), byte_fallback=False),
    "normalized added tokens": _with_normalised_tokens,
    "prefix space": lambda: byte_level(pre.ByteLevel(add_prefix_space=True), normalizers.Lowercase()),
    "falcon": lambda: byte_level(pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(False), pre.Digits()])),
    "cased": _split(Regex(CASED), "isolated"),
    "removed": _split(Regex(r"\w+|\s"), "removed", invert=True),
    "previous": _split(" ", "merged_with_previous"),
    "next": _split(Regex(r"\s"), "merged_with_next"),
}


def load(engine, folder, tokenizer, only_encodes=False):
    written = EngineTokenizer(tokenizer, 0, lambda note: None, only_encodes)
    (folder / "tokenizer.mtok").write_bytes(written.encode([2]))
    engine("load", str(folder), {})
    return written.suffix


@pytest.mark.parametrize("style", [*STYLES, *OTHERS, *ENCODER_STYLES])
def test_the_ids_are_the_librarys(style, engine, folder):
    tokenizer, seeded = OTHERS[style]() if style in OTHERS else in_style(style), random.Random(0)
    texts = [*TEXTS, PROSE, *PIECES, *("".join(seeded.choices(PIECES, k=seeded.randint(2, 9))) for _ in range(200))]
    suffix = load(engine, folder, tokenizer, style in ENCODER_STYLES)
    got = engine("each", "tokenizer_encode", texts)
    assert [text for text, ids in zip(texts, got) if ids + suffix != tokenizer.encode(text).ids] == []


def test_composition_is_that_of_unicode(engine, folder):
    """Every character that has parts is given both as it is and in parts."""
    composed = [c for c in map(chr, range(0x30000)) if unicodedata.normalize("NFD", c) != c]
    text = " ".join([c for c in composed if not "\uac10" < c < "\ud790"])
    tokenizer, texts = in_style("qwen"), [text, unicodedata.normalize("NFD", text)]
    load(engine, folder, tokenizer)
    assert engine("each", "tokenizer_encode", texts) == [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize("style", STYLES)
def test_each_token_is_decoded_as_its_text(style, engine, folder):
    tokenizer = in_style(style)
    texts = {token: tokenizer.decode([1, token], False)[3:] for token in range(tokenizer.get_vocab_size())}
    whole = {token: text for token, text in texts.items() if not {"\ufffd", "\0"}.intersection(text)}
    load(engine, folder, tokenizer)
    assert dict(zip(whole, engine("each", "tokenizer_decode", list(whole)))) == whole


def _changed(style="gpt2", **parts):
    tokenizer = Tokenizer.from_str(in_style(style).to_str())
    for name, part in parts.items():
        tokenizer.add_tokens([part]) if name == "token" else setattr(tokenizer, name, part)
    return tokenizer


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        (dict(model=models.Unigram([("a", 0.0)], 0)), "model Unigram, on bytes"),
        (dict(style="gemma", model=models.Unigram([("a", 0.0)], 0, True)), "byte_fallback"),
        (dict(model=models.WordLevel({"a": 0})), "model WordLevel"),
        (dict(model=models.BPE({"a": 0}, [], end_of_word_suffix="</w>")), "end_of_word_suffix"),
        (dict(style="gemma", model=models.BPE({"a": 0}, [], unk_token="a", fuse_unk=True)), "fuse_unk"),
        (dict(normalizer=normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])), "normalizer Strip"),
        (dict(normalizer=normalizers.Replace(Regex("a+"), " ")), "Replace with a regular expression"),
        (dict(pre_tokenizer=then_bytes(pre.UnicodeScripts())), "pre-tokenizer UnicodeScripts"),
        (dict(pre_tokenizer=then_bytes(pre.Split(Regex("(?<=a)b"), "isolated"))), r"expression at '\(\?<="),
        (dict(pre_tokenizer=then_bytes(pre.Split(Regex("a*"), "isolated"))), "matches an empty text"),
        (dict(pre_tokenizer=then_bytes(pre.Split("ab", "merged_with_next"))), "MergedWithNext"),
        (dict(pre_tokenizer=pre.Sequence([pre.Digits(), pre.ByteLevel(True)])), "pre-tokenizer ByteLevel"),
        (dict(decoder=decoders.WordPiece()), "decoder WordPiece"),
        (dict(token=AddedToken("word", single_word=True)), "single_word"),
        (dict(style="mistral", token=AddedToken(">>")), "overlaps another"),
        (dict(post_processor=processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])), "post-processor"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_has_no_equivalent_is_refused_by_name(parts, name):
    with pytest.raises(NoEquivalent, match=name):
        EngineTokenizer(_changed(**parts), 0, lambda note: None)


def test_a_known_limit_is_noted():
    notes = []
    EngineTokenizer(_changed("qwen", token=AddedToken("<end>", rstrip=True)), 0, notes.append)
    assert ["combining marks" in notes[0], "<end>" in notes[1]] == [True, True]
