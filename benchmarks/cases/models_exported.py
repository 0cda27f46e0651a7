"""Models that are exported here from their published weights."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.cases.model_tools import PHONEMES, SENTENCES, draw_scenes, export, normalise, run, speak, tokenize
from tests.harness.folders import Tensors, record


def make_picture_feeds(*shapes: tuple[int, int, int]) -> list[Tensors]:
    """Return one feed for each (batch, height, width)."""
    return [{"pixel_values": normalise(draw_scenes(*shape, seed=n))} for n, shape in enumerate(shapes)]


def logits(model: Any, *inputs: Any) -> Any:
    return model(*inputs).logits


def export_resnet50(folder: Path, feed: Tensors) -> None:
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    axes = {"pixel_values": {0: "batch"}, "logits": {0: "batch"}}
    export(folder, model, logits, feed, ["logits"], dynamo=False, opset=13, axes=axes)


def resnet50(folder: Path) -> None:
    feeds = make_picture_feeds((1, 224, 224), (2, 224, 224))
    export_resnet50(folder, feeds[0])
    record(folder, feeds)


def resnet50_qdq(folder: Path) -> None:
    """Build ResNet-50 with static int8 quantisation in the QDQ form, and per-channel weights."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        feeds = iter(make_picture_feeds(*[(1, 224, 224)] * 8))

        def get_next(self) -> Tensors | None:
            return next(self.feeds, None)

    feeds = make_picture_feeds((1, 224, 224), (2, 224, 224))
    with tempfile.TemporaryDirectory() as scratch:
        export_resnet50(Path(scratch), feeds[0])
        source, prepared = Path(scratch, "model.onnx"), Path(scratch, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, folder / "model.onnx", Calibration(), per_channel=True)
    # Roundings flip and cascade: on ONNX Runtime, input noise of 1e-5 moves the logits by 0.04 in relative L2, and
    # its own int8 kernels by 0.06. The float model is 0.08 away, so exact rounding is left to the operator tests.
    record(folder, feeds, rel_l2=0.1)


def mobilenet_se(folder: Path) -> None:
    """Build a model of depthwise convolutions, hard swish and squeeze-and-excite, as in MobileNetV3.

    The weights are seeded noise.
    """
    import torch
    from torch import nn

    def conv(source: int, target: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
        layer = nn.Conv2d(source, target, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(target, momentum=None))

    class Block(nn.Module):
        def __init__(self, source: int, target: int, kernel: int, stride: int) -> None:
            super().__init__()
            wide = 4 * source
            self.expand = nn.Sequential(
                conv(source, wide), nn.Hardswish(), conv(wide, wide, kernel, stride, wide), nn.Hardswish()
            )
            self.gate = nn.Sequential(
                nn.AdaptiveAvgPool2d(1),
                nn.Conv2d(wide, source, 1),
                nn.ReLU(),
                nn.Conv2d(source, wide, 1),
                nn.Hardsigmoid(),
            )
            self.project = conv(wide, target)
            self.residual = source == target and stride == 1

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            wide = self.expand(x)
            y = self.project(wide * self.gate(wide))
            return x + y if self.residual else y

    torch.manual_seed(0)
    blocks = [(16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1), (40, 80, 3, 2), (80, 80, 3, 1)]
    blocks += [(80, 96, 5, 2), (96, 96, 5, 1)]
    stem = [conv(3, 16, 3, 2), nn.Hardswish()]
    head = [conv(96, 576), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(576, 1000)]
    model = nn.Sequential(*stem, *(Block(*block) for block in blocks), *head)
    with torch.no_grad():  # one pass in training mode gives the batch norms real statistics
        model(torch.tensor(normalise(draw_scenes(8, 224, 224, seed=9))))
    feeds = make_picture_feeds((1, 224, 224), (2, 160, 192))
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    export(folder, model, lambda model, x: model(x), feeds[1], ["logits"], dynamo=True, opset=18, axes=axes)
    record(folder, feeds)


def vit_base(folder: Path) -> None:
    """Build ViT with the dynamo exporter's defaults: static shapes, opset 20 and weights in a file of their own."""
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    feeds = make_picture_feeds((1, 224, 224))
    export(folder, model, logits, feeds[0], ["logits"], dynamo=True, opset=20, external_data=True)
    record(folder, feeds)


def export_causal_lm(folder: Path, repo: str, *, attention: str, dynamo: bool, opset: int) -> None:
    """Export a decoder with its cache as inputs and outputs, run on a prompt and then on one more token."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32, attn_implementation=attention)
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    slots = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]

    def forward(model: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache(list(zip(past[::2], past[1::2])))
        result = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(part for layer in result.past_key_values.layers for part in (layer.keys, layer.values))

    def feed(ids: np.ndarray, past: Sequence[np.ndarray]) -> Tensors:
        seen, total = past[0].shape[2], past[0].shape[2] + ids.shape[1]
        return {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total, dtype=np.int64)[None],
            **{f"past_key_values.{slot}": value for slot, value in zip(slots, past)},
        }

    def blank(length: int) -> list[np.ndarray]:
        return [np.zeros((1, heads, length, width), np.float32) for _ in slots]

    axes = {name: {1: "sequence"} for name in ("input_ids", "position_ids", "logits")}
    axes |= {"attention_mask": {1: "total"}}
    axes |= {f"past_key_values.{slot}": {2: "past"} for slot in slots}
    axes |= {f"present.{slot}": {2: "total"} for slot in slots}
    ids = tokenize(repo, SENTENCES[:1])["input_ids"]
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    export(folder, model, forward, feed(ids, blank(5)), outputs, dynamo=dynamo, opset=opset, axes=axes)
    prompt = feed(ids, blank(0))
    scores, *present = run(folder / "model.onnx", prompt)
    record(folder, [prompt, feed(scores[:, -1:].argmax(-1), present)])


def distilgpt2_kv(folder: Path) -> None:
    export_causal_lm(folder, "distilbert/distilgpt2", attention="eager", dynamo=False, opset=17)


def smollm2_kv(folder: Path) -> None:
    export_causal_lm(folder, "HuggingFaceTB/SmolLM2-135M-Instruct", attention="sdpa", dynamo=True, opset=18)


def load_whisper() -> tuple[Any, np.ndarray]:
    """Return whisper-tiny, and the log-mel spectrogram of a spoken sentence."""
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    repo = "openai/whisper-tiny"
    extract = WhisperFeatureExtractor.from_pretrained(repo)
    features = extract(speak(PHONEMES[1]), sampling_rate=16000, return_tensors="np").input_features
    return WhisperForConditionalGeneration.from_pretrained(repo), features


def whisper_encoder(folder: Path) -> None:
    model, features = load_whisper()
    feed = {"input_features": features}
    outputs = ["last_hidden_state"]
    export(folder, model.model.encoder, lambda encoder, x: encoder(x)[0], feed, outputs, dynamo=False, opset=14)
    record(folder, [feed])


def whisper_decoder(folder: Path) -> None:
    import torch

    def forward(model: Any, ids: Any, states: Any) -> Any:
        return model.proj_out(model.model.decoder(input_ids=ids, encoder_hidden_states=states, use_cache=False)[0])

    model, features = load_whisper()
    with torch.no_grad():
        states = model.model.encoder(torch.tensor(features))[0].numpy()
    prefixes = ("<|en|><|transcribe|>", "<|en|><|transcribe|><|notimestamps|> The quick brown fox")
    tokenizer = Tokenizer.from_file(hf_hub_download("openai/whisper-tiny", "tokenizer.json"))
    rows = [tokenizer.encode("<|startoftranscript|>" + text, add_special_tokens=False).ids for text in prefixes]
    feeds = [{"input_ids": np.array([row], np.int64), "encoder_hidden_states": states} for row in rows]
    export(folder, model, forward, feeds[1], ["logits"], dynamo=True, opset=20, axes={"input_ids": {1: "sequence"}})
    record(folder, feeds)
