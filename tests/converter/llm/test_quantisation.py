"""Quantised folders: their quality on the real engine, their size, and the codes that they keep."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn.converter.llm.api import write_llm
from onnx2mnn.converter.llm.calibration_text import read_prompts
from onnx2mnn.converter.llm.source import read_source
from onnx2mnn.converter.llm.verification.probes import PROSE
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.schema.lazy import Held
from onnx2mnn.transforms.ir.notes import Notes
from onnx2mnn.transforms.quantization.fitting import fit_codes
from onnx2mnn.transforms.quantization.gptq import Gptq
from tests.converter.llm.decoders import HIDDEN, WIDTH, write_source
from tests.converter.llm.support import Reference, compared, measure_logits, read_json
from tests.converter.llm.vocabularies import in_style


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(PROSE * 2)
    return tmp_path / "text.txt"


@pytest.mark.parametrize(("bits", "most"), [(8, 0.03), (4, 0.4)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_logits_stay_close_and_a_tied_table_is_stored_once(bits, most, tied, engine, tmp_path):
    source = write_source(tmp_path / "source", tied=tied)
    folder = onnx2mnn.convert_llm(source, tmp_path / "out", weight_bits=bits, calibrate=False).path
    assert compared(engine, source, folder, memory="normal")[0] < most
    assert compared(engine, source, folder)[0] < most + 0.03  # with activations in 8 bits too
    layers, table = 2 * HIDDEN * (64 + 32 + 32 + 64 + 256) * bits // 8, 600 * HIDDEN
    rest = (folder / "llm.mnn.weight").stat().st_size - layers - table * (2 - tied) - 2 * 256 * WIDTH * 4
    assert 0 < rest < table / 2  # scales and biases
    assert not list(folder.glob("embeddings*"))


def test_smoothing_changes_no_result_and_spares_the_scales_for_blocks(engine, text, tmp_path):
    source = write_source(tmp_path / "source", biases=True, gated=True)
    model = onnx.load(source / "model.onnx")
    gains = {node.input[1] for node in model.graph.node if node.op_type == "Mul" and node.input[0].startswith("Div")}
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in gains][:-1]:
        outliers = np.where(np.arange(HIDDEN) % 32, 0.2, 5).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * outliers, tensor.name))
    onnx.save(model, source / "model.onnx")
    plain, smoothed = (
        onnx2mnn.convert_llm(source, tmp_path / str(n), weight_bits=8, inputs=x).path
        for n, x in enumerate([None, text])
    )
    assert ["dynamic_option" in read_json(folder / "config.json") for folder in (plain, smoothed)] == [True, False]
    assert compared(engine, source, smoothed, memory="normal")[0] < 0.02
    assert compared(engine, source, smoothed)[1] < 0.7 * compared(engine, source, plain)[1]


def test_of_a_long_text_only_pieces_are_read(tmp_path):
    path, source = tmp_path / "long.txt", read_source(write_source(tmp_path / "source", windows=(0,)))
    path.write_text("\u732b \u00e9 " * 1_000_000 + "the " * 1_000_000, "utf-8")
    tracemalloc.start()
    prompts = read_prompts(path, source, Notes())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4 and list(map(len, prompts)) == [512] * 16
    assert ["the" in source.tokenizer.decode(ids) for ids in (prompts[0], prompts[-1])] == [False, True]


def test_feedback_is_closer_than_nearest_rounding_and_repeats(engine, text, tmp_path):
    source, ids = (
        write_source(tmp_path / "source", windows=(0, 30), norms=True),
        in_style("gpt2").encode(PROSE).ids[:200],
    )
    divergences = []
    ways = dict(nearest=dict(calibrate=False), feedback=dict(inputs=text), again=dict(inputs=text), unasked={})
    for name, options in ways.items():
        folder = onnx2mnn.convert_llm(source, tmp_path / name, weight_bits=4, **options).path
        engine("load", str(folder), {"all_logits": True, "memory": "normal"})
        divergences.append(measure_logits(engine("logits", [ids]), Reference(source).logits(ids))[1])
    assert divergences[1] < 0.75 * divergences[0] and divergences[3] < 0.9 * divergences[0]
    assert len({(tmp_path / name / "llm.mnn.weight").read_bytes() for name in ("feedback", "again")}) == 1


def test_feedback_lowers_the_error_on_unseen_inputs():
    random = np.random.default_rng(0)
    mixing = random.standard_normal((160, 160), np.float32) * 0.97 ** np.arange(160, dtype=np.float32)[:, None]
    seen, unseen = random.standard_normal((2, 2000, 160), np.float32) @ mixing
    weight = random.standard_normal((24, 160), np.float32)
    nearest = fit_codes(Held(weight), 4, 32)
    scale, zero = nearest.scale.read(), nearest.zero.read()
    rounded = (Gptq.from_hessian(seen.T @ seen).quantize(weight, scale, zero, 15) - zero.repeat(32, 1)) * scale.repeat(
        32, 1
    )
    assert np.linalg.norm(unseen @ (rounded - weight).T) < 0.6 * np.linalg.norm(unseen @ (nearest.read() - weight).T)
    closest = np.clip(np.rint(weight / scale.repeat(32, 1) + zero.repeat(32, 1)), 0, 15)
    assert np.array_equal(Gptq.from_hessian(np.zeros((160, 160))).quantize(weight, scale, zero, 15), closest)


@pytest.mark.parametrize("bits", [4, 8])
def test_codes_that_arrive_are_kept(bits, engine, text, tmp_path):
    source = write_source(tmp_path / "source", attention="group", codes=True, embedding="blocks", scale=0.3)
    done = onnx2mnn.convert_llm(source, tmp_path / "out", weight_bits=bits, inputs=text)
    assert compared(engine, source, done.path, memory="normal")[0] < 1e-4
    assert read_json(done.path / "llm_config.json")["tie_embeddings"][3:5] == [4, 32]
    assert any("keep their codes" in note.text for note in done.notes)


def test_tables_of_positions_are_not_rounded(engine, tmp_path):
    source = write_source(tmp_path / "source", positions="learned", codes=True, embedding="blocks")
    folder = onnx2mnn.convert_llm(source, tmp_path / "out", weight_bits=4).path
    assert compared(engine, source, folder, memory="normal")[0] < 1e-4


def test_memory_does_not_grow_from_layer_to_layer(text, tmp_path):
    source, held = write_source(tmp_path / "source", windows=(0,) * 5), []

    def measure(step):
        if step.startswith("rounding layer"):
            tracemalloc.start()  # only the first call has an effect
            held.append(tracemalloc.get_traced_memory()[0])

    write_llm(source, tmp_path / "out", text, Providers(), False, measure, weight_bits=4)
    tracemalloc.stop()
    projections, weight_bytes = 6, HIDDEN * (64 + 32 + 32 + 64 + 256) * 4
    assert len(held) == 5 * projections
    assert held[4 * projections] - held[2 * projections] < weight_bytes  # two layers keep less than one's weights
