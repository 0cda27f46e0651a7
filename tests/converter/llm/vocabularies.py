"""Small tokenizers in the styles of the well-known families, trained here on Python's own language reference."""

import functools
import json
from pydoc_data.topics import topics

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
BOS, EOS, END_OF_TURN = 1, 2, 4
CORPUS = [*topics["types"].splitlines(), *["Grüße, café! 今天下午开会。 1234 5678 🙂    x\n\n"] * 20]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def byte_level(splitter=None, normalizer=None, size=600):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    tokenizer.pre_tokenizer = splitter or pre.ByteLevel(add_prefix_space=False)
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def then_bytes(*splitters):
    return pre.Sequence([*splitters, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def sentencepiece(splitter=None, normalizer=None, byte_fallback=True):
    """BPE over characters, with `▁` for a space and a token for each byte of an unknown character."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL, limit_alphabet=90, show_progress=False)
    trained.train_from_iterator(CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = [*model["vocab"], "▁▁", *(f"<0x{byte:02X}>" for byte in range(256 * byte_fallback))]
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback, fuse_unk=byte_fallback)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    return with_bos(tokenizer)


def with_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def edited(tokenizer, edit):
    """The tokenizer after `edit` has changed its JSON in place."""
    document = json.loads(tokenizer.to_str())
    edit(document)
    return Tokenizer.from_str(json.dumps(document))


def _llama3():
    def add_whole_words(document):
        model = document["model"]
        model["ignore_merges"] = True
        for word in ("Ġferry", "Ġferryman", "Ġdawn", "Hello", "Hell"):  # no merge leads to these
            model["vocab"].setdefault(word, len(model["vocab"]))

    return with_bos(edited(byte_level(then_bytes(pre.Split(Regex(WORDS), "isolated"))), add_whole_words))


def _qwen():
    tokenizer = byte_level(then_bytes(pre.Split(Regex(WORDS.replace("{1,3}", "")), "isolated")), normalizers.NFC())
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>", "<naïve▁one>")])
    return tokenizer


def _llama2():
    return sentencepiece(None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))


def subwords(model, trainer, normalizer, splitter):
    """A tokenizer for an embedding model, which puts a token on each side of a text."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return tokenizer


def word_piece(normalizer, splitter):
    trainer = trainers.WordPieceTrainer(vocab_size=500, special_tokens=SPECIAL, show_progress=False)
    return subwords(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=12), trainer, normalizer, splitter)


def unigram(normalizer, splitter):
    trainer = trainers.UnigramTrainer(
        vocab_size=300, special_tokens=SPECIAL, unk_token="<unk>", max_piece_length=4, show_progress=False
    )
    trained = subwords(models.Unigram(), trainer, normalizer, splitter)

    def drop_runs(document):  # whose cuts tie, and are then in another order in the engine
        document["model"]["vocab"] = [
            item for item in document["model"]["vocab"] if len(item[0]) == 1 or len({*item[0]}) > 1
        ]

    return edited(trained, drop_runs)


_SINGLE_SPACES = normalizers.Sequence([normalizers.Nmt(), normalizers.Replace(Regex(" {2,}"), " ")])
ENCODER_STYLES = {
    "bert": lambda: word_piece(normalizers.BertNormalizer(), pre.BertPreTokenizer()),
    "words": lambda: word_piece(None, pre.Whitespace()),
    "unigram": lambda: unigram(None, pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])),
    "single spaces": lambda: unigram(_SINGLE_SPACES, pre.Metaspace()),
}
STYLES = {
    "gpt2": byte_level,
    "smollm": lambda: byte_level(pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])),
    "llama3": _llama3,
    "qwen": _qwen,
    "llama2": _llama2,
    "mistral": lambda: sentencepiece(pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: sentencepiece(pre.Split(" ", "merged_with_previous"), normalizers.Replace(" ", "▁")),
}


@functools.cache
def in_style(name):
    return (STYLES | ENCODER_STYLES)[name]()


def save(folder, tokenizer, template=CHATML, **config):
    """Write the tokenizer's two files, as Hugging Face lays them out."""
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
