"""Embedding models give the vectors of sentence-transformers on the real engine."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import onnx2mnn
from tests.converter.llm import vocabularies
from tests.converter.llm.decoders import FLOAT, HIDDEN, INT64, Graph, make_model
from tests.converter.llm.support import edit_json

LONGEST, PAD = 24, 3
TEXTS = ["", "Types and objects", "Grüße, café!", "a <|im_start|> that pads", "a long sequence of values " * 20]


def write_embedder(folder, pooling, normalizes=True, style="bert", has_vector=False):
    """One layer of attention. Its positions skip the padding token, as RoBERTa's do."""
    g, random, tokenizer = Graph(), np.random.default_rng(0), vocabularies.in_style(style)

    def noise(*shape):
        return random.standard_normal(shape, np.float32)

    counted = g.Cast(g.Not(g.Equal("input_ids", PAD)), to=INT64)
    x = g.Gather(noise(tokenizer.get_vocab_size(), HIDDEN), "input_ids")
    x = g.Add(
        g.Add(x, g.Gather(noise(LONGEST + 1, HIDDEN), g.Mul(g.CumSum(counted, 1), counted))),
        g.Gather(noise(2, HIDDEN), "token_type_ids"),
    )
    q, k, v = (g.MatMul(x, noise(HIDDEN, HIDDEN) / 16) for _ in range(3))
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze("attention_mask", [1]), to=FLOAT)), np.finfo(np.float32).min)
    x = g.Add(x, g.MatMul(g.Softmax(g.Add(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), bias)), v))
    outputs = {"last_hidden_state": g.LayerNormalization(x, noise(HIDDEN), noise(HIDDEN))}
    outputs |= (
        {"sentence_embedding": g.MatMul(g.ReduceMean(x, [1], keepdims=0), noise(HIDDEN, 8))} if has_vector else {}
    )
    g.nodes += [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
    inputs = [
        helper.make_tensor_value_info(name, INT64, ["batch", "steps"])
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    (folder / "1_Pooling").mkdir(parents=True)
    onnx.save(
        make_model(g, inputs, [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]),
        folder / "model.onnx",
    )
    vocabularies.save(folder, tokenizer, None)
    edit_json(folder / "config.json")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=LONGEST)
    edit_json(folder / "1_Pooling/config.json", **pooling)
    write_modules(folder, "Transformer", "Pooling", *["Normalize"] * normalizes)
    return folder


def write_modules(folder, *kinds):
    modules = [
        {"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"} for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def run_model(source, text, style="bert", output="last_hidden_state"):
    ids = vocabularies.in_style(style).encode(text).ids
    ids = np.array([ids if len(ids) <= LONGEST else [*ids[: LONGEST - 1], ids[-1]]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return onnxruntime.InferenceSession(source / "model.onnx").run([output], feeds)[0][0]


def assert_vectors(engine, folder, wanted, most=2e-3):
    errors = np.linalg.norm(engine("vectors", str(folder), TEXTS) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert errors.max() < most


def test_the_mean_is_normalised_and_a_long_text_keeps_its_last_token(engine, tmp_path):
    source = write_embedder(tmp_path / "source", {"pooling_mode_mean_tokens": True})
    done = onnx2mnn.convert_llm(source, tmp_path / "out", verify=True)
    assert (done.kind, done.precision, done.verification.ok, done.verification.texts) == ("embedder", "low", True, 14)
    means = np.stack([run_model(source, text).mean(0) for text in TEXTS])
    assert_vectors(engine, done.path, means := means / np.linalg.norm(means, axis=1, keepdims=True))
    assert_vectors(engine, onnx2mnn.convert_llm(source, tmp_path / "out", weight_bits=8).path, means, 0.03)


def test_every_way_of_pooling_follows_a_prompt_in_lower_case(engine, tmp_path):
    flags = "cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
    source = write_embedder(
        tmp_path / "source",
        {"pooling_mode_mean_tokens": False, **{f"pooling_mode_{flag}": True for flag in flags}},
        False,
        "unigram",
    )
    edit_json(source / "sentence_bert_config.json", do_lower_case=True)
    edit_json(source / "config_sentence_transformers.json", prompts={"query": "It's: "}, default_prompt_name="query")

    def pool(x):
        weights = np.arange(1, len(x) + 1)
        return np.concatenate([x[0], x.max(0), x.sum(0) / len(x) ** 0.5, weights @ x / weights.sum(), x[-1]])

    wanted = np.stack([pool(run_model(source, f"It's: {text}".lower(), "unigram")) for text in TEXTS])
    assert_vectors(engine, onnx2mnn.convert_llm(source, tmp_path / "out").path, wanted)


@pytest.mark.parametrize("has_vector", [True, False])
def test_other_modules_must_be_in_the_model(has_vector, engine, tmp_path):
    source = write_embedder(tmp_path / "source", {}, has_vector=has_vector)
    write_modules(source, "Transformer", "Pooling", "Dense")
    if has_vector:
        wanted = np.stack([run_model(source, text, output="sentence_embedding") for text in TEXTS])
        assert_vectors(engine, onnx2mnn.convert_llm(source, tmp_path / "out").path, wanted)
    else:
        with pytest.raises(onnx2mnn.RefusedError, match=r"(?s)Pooling, Dense.*--library-name sentence_transformers"):
            onnx2mnn.convert_llm(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("modules.json", "{}", "a list of modules"),
        ("modules.json", '[{"type": "Transformer"}, {"type": "Pooling", "path": "../other"}]', "a folder beside it"),
        ("modules.json", '[{"type": "Transformer"}, {"type": "Pooling", "path": "absent"}]', "does not exist"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "one or more of cls"),
    ],
)
def test_bad_settings_are_named(file, text, message, tmp_path):
    source = write_embedder(tmp_path / "source", {})
    (source / file).write_text(text)
    with pytest.raises(onnx2mnn.BadFileError, match=message):
        onnx2mnn.convert_llm(source, tmp_path / "out")
