"""Models whose makers publish them as ONNX."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.cases.model_tools import (
    KOKORO,
    LJSPEECH,
    MINILM,
    PHONEMES,
    RAPIDOCR,
    SENTENCES,
    copy_from_hub,
    copy_from_wheel,
    draw_page,
    make_piper_feed,
    normalise,
    run,
    speak,
    tokenize,
)
from tests.harness.folders import Tensors, record, write_case


def minilm_feeds(second: Sequence[str] = SENTENCES) -> list[Tensors]:
    batches = [tokenize(MINILM, SENTENCES[:1]), tokenize(MINILM, second)]
    return [{**batch, "token_type_ids": np.zeros_like(batch["input_ids"])} for batch in batches]


def minilm(folder: Path) -> None:
    copy_from_hub(folder, MINILM, "onnx/model.onnx")
    record(folder, minilm_feeds())


def minilm_fp16(folder: Path) -> None:
    """Pass the published float model through ONNX Runtime's float16 tool, keeping float32 inputs and outputs."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(folder / "model.onnx"))
    record(folder, minilm_feeds())


def minilm_int8(folder: Path) -> None:
    """Build MiniLM with dynamic quantisation: DynamicQuantizeLinear and MatMulInteger."""
    copy_from_hub(folder, MINILM, "onnx/model_quantized.onnx")
    # No padding here: at padded positions, rounding moves values by as much as the output's whole scale (5.9).
    # Elsewhere one flipped rounding moves them by 0.2, as between ONNX Runtime with and without its optimiser.
    record(folder, minilm_feeds(SENTENCES[2:]), atol=0.5)


def minilm_fused(folder: Path) -> None:
    """Pass MiniLM through ONNX Runtime's transformer optimiser, as Optimum does, for com.microsoft operators."""
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(
        hf_hub_download(MINILM, "onnx/model.onnx"), "bert", num_heads=12, hidden_size=384, opt_level=0
    )
    model.save_model_to_file(str(folder / "model.onnx"))
    record(folder, minilm_feeds())


def minilm_int4(folder: Path) -> None:
    """Build MiniLM with four-bit weights in blocks of 32, as com.microsoft's MatMulNBits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")), block_size=32, is_symmetric=True
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(folder / "model.onnx"))
    record(folder, minilm_feeds())


def piper_ljspeech(folder: Path) -> None:
    copy_from_hub(folder, "rhasspy/piper-voices", LJSPEECH)
    record(folder, [make_piper_feed(LJSPEECH, phonemes) for phonemes in PHONEMES])


def make_kokoro_feeds() -> list[Tensors]:
    """Return Kokoro's inputs, with a style vector of zeros in place of a published voice."""
    table = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text(encoding="utf-8"))["model"]["vocab"]
    voice = {"style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}
    rows = [[0, *(table[symbol] for symbol in phonemes), 0] for phonemes in (PHONEMES[0], PHONEMES[1][:24])]
    return [{"input_ids": np.array([row], np.int64), **voice} for row in rows]


def kokoro(folder: Path) -> None:
    copy_from_hub(folder, KOKORO, "onnx/model.onnx")
    # The vocoder is chaotic: on ONNX Runtime, noise of 1e-7 in the style moves samples by more than their own size.
    # So this case checks the waveform's length and that it is finite, and kokoro_encoder checks values.
    record(folder, make_kokoro_feeds(), random=True)


def kokoro_encoder(folder: Path) -> None:
    """Cut Kokoro before its decoder, leaving ALBERT, six bidirectional LSTMs and a data-dependent length."""
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    outputs = [f"/encoder/{name}_output_0" for name in ("MatMul_1", "F0_proj/Conv", "N_proj/Conv")]
    for name, channels in zip(outputs, (512, 1, 1)):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, None]))
    encoder = onnx.utils.Extractor(model).extract_model([value.name for value in model.graph.input], outputs)
    write_case(folder, encoder, make_kokoro_feeds())


def silero_vad(folder: Path) -> None:
    """Build an If on the sample rate around an LSTM, with a data set for each branch, the second with a live state."""
    copy_from_wheel(folder, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
    audio = speak(PHONEMES[1])
    wide = {
        "input": audio[None, 4000:4576],
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000, np.int64),
    }
    chunks = np.stack([audio[:8000:2], audio[8000:16000:2]])
    narrow = {"input": chunks[:, 2000:2288], "state": np.zeros((2, 2, 128), np.float32), "sr": np.array(8000, np.int64)}
    state = run(folder / "model.onnx", narrow)[1]
    record(folder, [wide, {**narrow, "input": chunks[:, 2256:2544], "state": state}])


def ppocr_det(folder: Path) -> None:
    copy_from_wheel(folder, RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx")
    text = "Invoice 20417\nTotal due: 86.50\nThank you"
    # MNN's global average pools sum in another order, and large weights grow that to 6e-4 in a probability.
    record(folder, [{"x": normalise([draw_page(text, *size)])} for size in ((320, 320), (224, 480))], atol=2e-3)


def text_lines(first_width: int, second_width: int) -> list[Tensors]:
    one = [draw_page("Exit 12", 48, first_width)]
    two = [draw_page("Total due: 86.50", 48, second_width), draw_page("Platform 4", 48, second_width).rotate(180)]
    return [{"x": normalise(one)}, {"x": normalise(two)}]


def ppocr_cls(folder: Path) -> None:
    copy_from_wheel(folder, RAPIDOCR, "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx")
    record(folder, text_lines(192, 256))


def ppocr_rec(folder: Path) -> None:
    copy_from_wheel(folder, RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")
    record(folder, text_lines(160, 320))


def magika(folder: Path) -> None:
    copy_from_wheel(folder, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx")

    def features(text: str) -> list[int]:
        """Return the first and the last 1024 bytes, padded towards the middle with 256."""
        content = list(text.encode())
        padding = [256] * (1024 - len(content))
        return content[:1024] + padding + padding + content[-1024:]

    source = "import sys\n\n" + "".join(f"def scale_{n}(value):\n    return value * {n}\n\n\n" for n in range(40))
    files = [source, json.dumps({"sentences": SENTENCES}, indent=1), " ".join(SENTENCES)]
    record(folder, [{"bytes": np.array([features(text) for text in batch], np.int32)} for batch in (files[:1], files)])
