"""Converts `tokenizer.json` to `tokenizer.mtok`. What the engine lacks is rewritten as an equivalent, or refused."""

from __future__ import annotations

import itertools
import json
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer, models, pre_tokenizers

from onnx2mnn.converter.llm.tokenizer import patterns, steps
from onnx2mnn.converter.llm.tokenizer.steps import Component, encode_string
from onnx2mnn.converter.llm.tokenizer.subwords import encode_tables
from onnx2mnn.converter.llm.tokenizer.vocabulary import Vocabulary
from onnx2mnn.converter.llm.unsupported import NoEquivalent

_SPACE = "▁"
_AFTER_PREFIX = "\ufdd0"
"""Unicode sets this aside for a program's own use."""
_MARKERS = [chr(code) for code in range(32) if not chr(code).isspace()]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


class EngineTokenizer:
    """Holds a Hugging Face tokenizer in the engine's form.

    Raises `NoEquivalent`. `note` is told of texts for which the engine may give other ids than the library. With
    `only_encodes`, as for an embedding model, it need not decode, and its caller writes the `suffix` after each text.
    """

    def __init__(
        self, tokenizer: Tokenizer, rows: int, note: Callable[[str], None], only_encodes: bool = False
    ) -> None:
        self._tokenizer, self._note = tokenizer, note
        document = json.loads(tokenizer.to_str())
        self._model, self._added = _check_model(document["model"]), document["added_tokens"]
        self._normalizers = steps.flatten(document["normalizer"])
        self._splitters = [part for part in steps.flatten(document["pre_tokenizer"]) if not self._is_idle(part)]
        self._byte_level = any(part["type"] == "ByteLevel" for part in self._splitters)
        self.prefix, self.suffix = _find_ends(tokenizer)
        """The ids that every text starts with, and those that it ends with."""
        self.after_prefix = ""
        """What a text starts with to be read as if the tokens of `prefix` had been written before it."""
        if not only_encodes:
            _check_decoder(steps.flatten(document["decoder"]), self._byte_level)
            if self.suffix:
                raise NoEquivalent("the post-processor, which adds tokens after the text,")
        for item in self._added:
            changes = self._model["type"] != "BPE" and item["normalized"] and not item["special"]
            if item["single_word"] or (changes and self._is_matched_normalised(item)):
                how = "with single_word" if item["single_word"] else "which is matched in normalized text"
                raise NoEquivalent(f"the added token '{item['content']}', {how},")
        self._tables = self._encode_bpe(rows) if self._model["type"] == "BPE" else encode_tables(document, note)
        self._note_limits()

    def _encode_bpe(self, rows: int) -> list[bytes]:
        """Return the normalisers, the pre-tokenizers and the model."""
        tokenizer = self._tokenizer
        size = max(rows, 1 + max(tokenizer.get_vocab().values(), default=0))
        self._vocabulary = Vocabulary(self._model["vocab"], self._model["merges"], size)
        self._normalising = [step for part in self._normalizers for step in steps.convert_normalizer(part)]
        self._splitting = [step for part in self._splitters for step in steps.convert_pre_tokenizer(part)]
        self._name_added_tokens()
        self._add_prefix_and_marked_tokens()
        self._cover_unknown_characters()
        if self._model["ignore_merges"]:
            self._keep_whole_words()
        sequences = steps.encode_sequence(4, self._normalising), steps.encode_sequence(6, self._splitting)
        return [*sequences, self._vocabulary.encode()]

    def encode(self, stops: Sequence[int]) -> bytes:
        """Return the bytes of `tokenizer.mtok`.

        It lists no special ids: the engine would match those before longer added tokens.
        """
        header = f"430 4\n0 {len(stops)} {len(self.prefix)}\n{' '.join(map(str, [*stops, *self.prefix]))}\n"
        added = [
            struct.pack("<I???", x["id"], x["special"], x["lstrip"], x["rstrip"]) + encode_string(x["content"])
            for x in self._added
        ]
        decoder = b"\0" if self._byte_level else b"\2" + encode_string(_SPACE) + b"\0"
        return b"".join([header.encode(), *self._tables, decoder, struct.pack("<I", len(added)), *added])

    def _is_idle(self, splitter: Component) -> bool:
        """Tell whether a pre-tokenizer only splits at a character that the last normaliser has replaced."""
        match self._normalizers[-1:], splitter:
            case [{"type": "Replace", "pattern": {"String": old}, "content": new}], {"type": "Split", "invert": False}:
                return bool(splitter["pattern"] == {"String": old} and len(old) == 1 and old not in new)
        return False

    def _name_added_tokens(self) -> None:
        """Put the added tokens into the vocabulary, since the engine decodes only what that holds."""
        for item in self._added:
            text = _AS_BYTES.pre_tokenize_str(item["content"])[0][0] if self._byte_level else item["content"]
            self._vocabulary.texts.setdefault(item["id"], text)

    def _add_prefix_and_marked_tokens(self) -> None:
        """Add the normalisers that put a space before a text, and that mark added tokens inside it.

        The engine cuts a text at its added tokens first, and then treats every part alike. A token that is matched
        after normalising, or after which no prefix is due, must stay in the text instead.
        """
        space, scheme = self._find_prefix_scheme()
        first_only = scheme == "first"
        marked = [item for item in self._added if first_only or self._is_matched_normalised(item)]
        if first_only and self._normalizers:
            raise NoEquivalent("the pre-tokenizer Metaspace, with prepend_scheme 'first' after a normalizer,")
        if marked and (len(self._splitters) > first_only or self._byte_level):
            raise NoEquivalent(f"the added token '{marked[0]['content']}', which is matched in normalized text,")
        marker, marking = self._mark_tokens(marked) if marked else ("", [])
        if marked:  # a token at the start takes no prefix, but the marker's own character does
            own = [steps.replace(steps.START + marker.encode(), space + marker)] if first_only else []
            marking = [*own, *marking, steps.replace(steps.START + marker.encode(), marker)]
        spaces = [steps.replace(" ", space)] if space != " " else []
        self._normalising += marking + spaces if scheme == "never" else steps.ensure_prefix(space, marking + spaces)
        if self.prefix and self.prefix[-1] in (item["id"] for item in marked):
            self.after_prefix = _AFTER_PREFIX
            self._normalising.append(steps.replace(space * first_only + self._normalise(_AFTER_PREFIX), ""))
        self._added = [item for item in self._added if item not in marked]

    def _find_prefix_scheme(self) -> tuple[str, str]:
        """Return what stands for a space, and which parts of a text get one in front: `always`, `first` or `never`."""
        for index, part in enumerate(self._splitters):
            prefixes = part["type"] == "Metaspace" or part.get("add_prefix_space")
            if prefixes and (index or part.get("replacement", _SPACE) != _SPACE):
                raise NoEquivalent(f"the pre-tokenizer {part['type']}, with these settings and in this place,")
        first = self._splitters[0] if self._splitters else {}
        if first.get("type") == "Metaspace":
            return _SPACE, first["prepend_scheme"]
        return " ", "always" if first.get("add_prefix_space") else "never"

    def _normalise(self, text: str) -> str:
        return str(self._tokenizer.normalizer.normalize_str(text)) if self._normalizers else text

    def _is_matched_normalised(self, item: Component) -> bool:
        rewrites = any(part["type"] not in steps.UNICODE_FORMS for part in self._normalizers)
        return bool(item["normalized"] and (rewrites or self._normalise(item["content"]) != item["content"]))

    def _mark_tokens(self, tokens: list[Component]) -> tuple[str, list[bytes]]:
        """Return a marker, and normalisers that turn each token into it and a number, which merges turn back."""
        vocabulary = self._vocabulary
        spelled = {self._normalise(item["content"]): item["id"] for item in tokens}
        beginnings = {text[:stop] for text in spelled for stop in range(1, len(text))}
        for item, text in zip(tokens, spelled):
            if item["lstrip"] or item["rstrip"] or any(text[at:] in beginnings for at in range(1, len(text))):
                raise NoEquivalent(f"the added token '{item['content']}', which strips spaces or overlaps another,")
        used = set("".join(spelled))
        marker = next((c for c in _MARKERS if c not in vocabulary.ids and c not in used), None)
        digits = sorted(text for text in vocabulary.ids if len(text) == 1 and text.isalnum() and text not in used)
        if marker is None or len(digits) < 2:
            raise NoEquivalent("this way of matching added tokens")
        width = next(width for width in itertools.count(1) if len(digits) ** width > len(spelled))
        numbers = (marker + "".join(number) for number in itertools.product(digits, repeat=width))
        own = [(marker, token.id) for token in self._tokenizer.model.tokenize(marker)]
        marking = [] if own else [steps.replace(marker, "")]
        for (text, token), number in zip([*own, *sorted(spelled.items(), key=lambda item: -len(item[0]))], numbers):
            marking.append(steps.replace(text, number))
            vocabulary.join(number, token)
        self._splitting.insert(0, steps.split(rf"{patterns.escape(marker)}[\s\S]{{{width}}}"))
        return marker, marking

    def _cover_unknown_characters(self) -> None:
        """Make an unknown character give the same ids as in the library, or refuse the tokenizer.

        The engine looks up each byte of an unknown character, and drops those that it does not find.
        """
        ids, unknown = self._model["vocab"], self._model["unk_token"]
        present = sum(name in ids for name in _BYTES)
        if self._byte_level and all(c in ids for c in pre_tokenizers.ByteLevel.alphabet()):
            return
        if self._model["byte_fallback"] and all(name in ids or chr(byte) in ids for byte, name in enumerate(_BYTES)):
            return
        if present or (unknown in ids and self._model["fuse_unk"]):
            raise NoEquivalent("the model BPE, with fuse_unk or with some tokens for bytes but no whole byte_fallback,")
        if unknown in ids:
            for name in _BYTES[:0x80] + _BYTES[0xC0:]:  # the bytes that start a character
                self._vocabulary.alias(name, ids[unknown])

    def _keep_whole_words(self) -> None:
        """Keep a piece that is a token whole, as `ignore_merges` asks.

        Mark those that the merges would not arrive at.
        """
        ids = self._model["vocab"]
        merging = models.BPE(ids, [tuple(pair) for pair in self._model["merges"]])
        added = {item["content"] for item in self._added}
        words = {text for text in ids if text not in added and [t.id for t in merging.tokenize(text)] != [ids[text]]}
        by_depth = defaultdict(list)  # a word and its beginning need markers of their own
        for word in sorted(words):
            by_depth[sum(word[:stop] in words for stop in range(1, len(word)))].append(word)
        if words and (not self._byte_level or len(by_depth) > len(_MARKERS) or set("".join(words)) - ids.keys()):
            raise NoEquivalent("the model BPE, with ignore_merges and this vocabulary,")
        for marker, group in zip(_MARKERS, by_depth.values()):
            others = f"{patterns.escape(marker)}(?!(?:{'|'.join(map(patterns.escape, group))})$)"
            self._splitting += [steps.mark_pieces(marker), steps.split(others, removed=True)]
            for word in group:
                self._vocabulary.join(marker + word, ids[word])

    def _note_limits(self) -> None:
        for form in {part["type"] for part in self._normalizers}.intersection([*steps.UNICODE_FORMS, "Precompiled"]):
            form = form.replace("Precompiled", "NFKC")
            self._note(
                f"the engine cannot reorder combining marks for {form}, so a letter with several may get other tokens; "
                f"text that is in {form} already is exact"
            )
        if stripping := [item["content"] for item in self._added if item["lstrip"] or item["rstrip"]]:
            self._note(f"beside '{stripping[0]}' and its like, the engine strips only the white space of ASCII")


def _check_model(model: Component) -> Component:
    if model["type"] not in ("BPE", "WordPiece", "Unigram"):
        raise NoEquivalent(f"the model {model['type']}")
    for setting in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model["type"] == "BPE" and model[setting]:
            raise NoEquivalent(f"the model BPE, with {setting},")
    return model


def _check_decoder(parts: list[Component], byte_level: bool) -> None:
    """Refuse a decoder that the engine does not have.

    The engine decodes a token at a time: by bytes, or else with `▁` as a space and `<0x41>` as a byte.
    """
    for part in parts:
        match part:
            case {"type": "ByteLevel"} if byte_level:
                pass
            case {"type": "Fuse"} | {"type": "Strip", "content": " ", "stop": 0}:
                pass
            case {"type": "ByteFallback"} | {"type": "Metaspace", "replacement": "▁"} if not byte_level:
                pass
            case {"type": "Replace", "pattern": {"String": "▁"}, "content": " "} if not byte_level:
                pass
            case _:
                raise NoEquivalent(f"the decoder {part['type']}")


def _find_ends(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor adds before a text, and those after it."""
    word = next((text for text in tokenizer.get_vocab() if tokenizer.encode(text, add_special_tokens=False).ids), "")
    whole = tokenizer.encode(word)
    own = [at for at, is_added in enumerate(whole.special_tokens_mask) if not is_added] or [len(whole.ids)]
    return list(whole.ids[: own[0]]), list(whole.ids[own[-1] + 1 :])
