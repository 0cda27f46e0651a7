"""A vision-language model in three files answers a prompt with a picture on the real engine."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image
from tokenizers import Tokenizer

import onnx2mnn
from tests.converter.llm.decoders import FLOAT, HIDDEN, INT64, WIDTH, Graph, make_model, write_source
from tests.converter.llm.support import edit_json, measure_logits
from tests.converter.llm.vocabularies import in_style

SIZE, PATCH, MEAN, DEVIATION = 32, 16, [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
AROUND, WHOLE, PAD = "<fake_token_around_image>", "<global-img>", "<image>"
IN_PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>{% endfor %}"


def save_part(path, g, y, inputs):
    g.nodes.append(helper.make_node("Identity", [y], ["features"]))
    infos = [helper.make_tensor_value_info(name, *form) for name, form in inputs.items()]
    onnx.save(make_model(g, infos, [helper.make_tensor_value_info("features", FLOAT, None)]), path)


def write_vision(folder, tokens=(AROUND, WHOLE, PAD), **more_inputs):
    tokenizer, random = Tokenizer.from_str(in_style("llama3").to_str()), np.random.default_rng(1)
    tokenizer.add_special_tokens(list(tokens))
    write_source(folder, tokenizer, IN_PARTS, embedding="given")
    (folder / "model.onnx").rename(folder / "decoder_model_merged.onnx")
    g, codes = Graph(), random.integers(-100, 100, (tokenizer.get_vocab_size(), HIDDEN), np.int8)
    rows = g.Mul(g.Cast(g.Gather(codes, "input_ids"), to=FLOAT), 1 / 64)
    save_part(folder / "embed_tokens.onnx", g, rows, {"input_ids": (INT64, ["batch", "steps"])})
    g = Graph()
    pixels = g.Mul("pixel_values", g.Cast(g.Unsqueeze("pixel_attention_mask", [2]), to=FLOAT))
    weights = random.standard_normal((HIDDEN, 3, PATCH, PATCH)) / 30
    patches = g.Conv(g.Reshape(pixels, [-1, 3, SIZE, SIZE]), weights, strides=[PATCH, PATCH])
    inputs = {
        "pixel_values": (FLOAT, ["batch", "tiles", 3, SIZE, SIZE]),
        "pixel_attention_mask": (TensorProto.BOOL, ["batch", "tiles", SIZE, SIZE]),
    }
    save_part(
        folder / "vision_encoder.onnx",
        g,
        g.Transpose(g.Reshape(patches, [0, HIDDEN, -1]), perm=[0, 2, 1]),
        inputs | more_inputs,
    )
    edit_json(
        folder / "preprocessor_config.json", image_mean=MEAN, image_std=DEVIATION, max_image_size={"longest_edge": SIZE}
    )
    edit_json(folder / "config.json", model_type="seer")
    return folder, tokenizer


def run_part(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def test_a_prompt_with_two_pictures_gives_the_logits_of_the_three_files(engine, tmp_path):
    source, tokenizer = write_vision(tmp_path / "source")
    done = onnx2mnn.convert_llm(source, tmp_path / "out", verify=True)
    assert done.kind == "vision" and done.verification.ok
    pictures = np.random.default_rng(0).integers(256, size=(2, SIZE, SIZE, 3), dtype=np.uint8)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    shown = AROUND + WHOLE + PAD * 4 + AROUND
    ids = np.array([tokenizer.encode(f"Is {shown} like {shown}?<|im_end|>").ids])
    engine("load", str(done.path), {})
    prompts = engine(
        "each", "apply_chat_template", [f"Is <img>{tmp_path / '0.png'}</img> like <img>{tmp_path / '1.png'}</img>?"]
    )
    assert engine("each", "tokenizer_encode", prompts) == ids.tolist()
    pixels = ((pictures / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)[None].astype(np.float32)
    features = run_part(
        source / "vision_encoder.onnx", pixel_values=pixels, pixel_attention_mask=np.ones((1, 2, SIZE, SIZE), bool)
    )
    embeddings = run_part(source / "embed_tokens.onnx", input_ids=ids)
    embeddings[ids == tokenizer.token_to_id(PAD)] = features.reshape(-1, HIDDEN)
    cache = {
        f"past_key_values.{n}.{part}": np.zeros((1, 2, 0, WIDTH), np.float32)
        for n in (0, 1)
        for part in ("key", "value")
    }
    feeds = dict(inputs_embeds=embeddings, attention_mask=ids * 0 + 1, position_ids=np.arange(ids.size)[None], **cache)
    wanted = run_part(source / "decoder_model_merged.onnx", **feeds)[0, -1:]
    assert measure_logits(engine("logits", ids.tolist()), wanted)[0] < 1e-3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(tokens=("<|vision_start|>", "<|image_pad|>")), "of the kind 'seer' is not converted"),
        (dict(image_grid_thw=(INT64, ["images", 3])), "takes pixel_values, pixel_attention_mask, image_grid_thw"),
    ],
)
def test_another_kind_is_refused_by_name(changes, cause, tmp_path):
    with pytest.raises(onnx2mnn.RefusedError, match=cause):
        onnx2mnn.convert_llm(write_vision(tmp_path / "source", **changes)[0], tmp_path / "out")


@pytest.mark.parametrize("name", ["embed_tokens.onnx", "preprocessor_config.json"])
def test_a_missing_part_is_named(name, tmp_path):
    source, _ = write_vision(tmp_path / "source")
    (source / name).unlink()
    with pytest.raises(onnx2mnn.BadFileError, match=name):
        onnx2mnn.convert_llm(source, tmp_path / "out")
