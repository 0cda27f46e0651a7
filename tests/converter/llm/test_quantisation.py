"""Quantised folders: their quality on the real engine, their size, and the codes that they keep."""

import tracemalloc

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.llm.api import write_llm
from onnx2mnn.converter.llm.probes import PROSE
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.schema.lazy import Held
from onnx2mnn.transforms.quantization.fitting import fit_codes
from onnx2mnn.transforms.quantization.gptq import Gptq
from tests.converter.llm.decoders import CONTEXT, HIDDEN, WIDTH, write_source
from tests.converter.llm.support import IDS, Reference, compared, measure_logits, read_json
from tests.converter.llm.vocabularies import in_style


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(PROSE * 2)
    return tmp_path / "text.txt"


@pytest.mark.parametrize(("bits", "most"), [(8, 0.03), (4, 0.4)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_logits_stay_close_and_a_tied_table_is_stored_once(bits, most, tied, engine, tmp_path):
    source = write_source(tmp_path / "source", tied=tied)
    folder = onnx2mnn.convert_llm(source, tmp_path / "out", weight_bits=bits).path
    assert compared(engine, source, folder, memory="normal")[0] < most
    assert compared(engine, source, folder)[0] < most + 0.03  # with activations in 8 bits too
    layers, table = 2 * HIDDEN * (64 + 32 + 32 + 64 + 256) * bits // 8, 600 * HIDDEN
    rest = (folder / "llm.mnn.weight").stat().st_size - layers - table * (2 - tied) - 2 * CONTEXT * WIDTH * 4
    assert 0 < rest < table / 2  # scales and biases
    assert not list(folder.glob("embeddings*"))


@pytest.mark.parametrize("design", [{}, dict(windows=(0, 7)), dict(positions="learned"), dict(positions="by length")])
def test_prompts_go_in_chunks_unless_that_changes_the_logits(design, engine, tmp_path):
    source = write_source(tmp_path / "source", **design)
    folder = onnx2mnn.convert_llm(source, tmp_path / "out", weight_bits=8).path
    in_chunks = "chunk" in read_json(folder / "config.json")
    assert in_chunks == (design.get("positions") != "by length")
    engine("load", str(folder), {"memory": "normal", "chunk": 32 * in_chunks})
    assert measure_logits(engine("logits", [IDS[:-1], IDS[-1:]]), Reference(source).logits(IDS)[-2:])[0] < 0.03


def test_feedback_is_closer_than_nearest_rounding_and_repeats(engine, text, tmp_path):
    source, ids = (
        write_source(tmp_path / "source", windows=(0, 30), norms=True),
        in_style("gpt2").encode(PROSE).ids[:200],
    )
    divergences = []
    for name, inputs in ("nearest", None), ("feedback", text), ("again", text):
        folder = onnx2mnn.convert_llm(source, tmp_path / name, weight_bits=4, inputs=inputs).path
        engine("load", str(folder), {"all_logits": True, "memory": "normal"})
        divergences.append(measure_logits(engine("logits", [ids]), Reference(source).logits(ids))[1])
    assert divergences[1] < 0.75 * divergences[0]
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
