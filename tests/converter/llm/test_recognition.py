"""Decoders of many designs give ONNX Runtime's logits on the real engine, or are refused with the node."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx2mnn
from tests.converter.llm.decoders import FLOAT, write_source
from tests.converter.llm.support import IDS, Reference, compared, measure_logits, ops_of, read_json

DESIGNS = {
    "plain": dict(gated=True),
    "sdpa": dict(attention="sdpa", biases=True, groups=1),
    "standard operator": dict(attention="standard", scale=0.4, groups=4),
    "group query": dict(attention="group", takes_positions=False, codes=True, embedding="blocks"),
    "group query, window": dict(attention="group", positions="interleaved", windows=(20, 20), scale=0.1),
    "learned": dict(positions="learned", takes_positions=False, groups=4, tied=True),
    "partial": dict(turned=6, attention="sdpa", head="capped"),
    "interleaved": dict(positions="interleaved", turned=8, biases=True),
    "interleaved after norms": dict(positions="interleaved", norms=True),
    "scaled": dict(amplitude=1.2, norms=True, scale=1.0, embedding="int8"),
    "cut tables": dict(positions="cut", takes_positions=False, head="normalised"),
    "experts": dict(experts=True),
    "computed angles": dict(computes_angles=True),
    "short convolutions": dict(mixers=("conv", "biased conv")),
    "delta rule": dict(mixers=("delta", "conv", "plain delta")),
    "one window": dict(windows=(0, 7)),
    "long window": dict(windows=(100, 100), attention="standard"),
}


def converted(tmp_path, **design):
    source = write_source(tmp_path / "source", **design)
    return source, onnx2mnn.convert_llm(source, tmp_path / "out").path


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_the_engine_gives_the_logits_with_its_own_ops(design, engine, tmp_path):
    source, folder = converted(tmp_path, **design)
    assert compared(engine, source, folder, memory="normal")[0] < 3e-3  # the embeddings are in float16
    counts = Counter(op.type for op in ops_of(folder))
    assert (counts["Attention"], counts["RoPE"]) == (2, 2 * (design.get("positions") != "learned"))
    assert (counts["LinearAttention"], counts["While"]) == (len(design.get("mixers", ())), 0)
    assert not counts["Range"] + counts["MatMul"], "positions are counted, or a product is not a convolution"
    assert read_json(folder / "llm_config.json").get("sliding_window", 0) == max(design.get("windows", [0]))


@pytest.mark.parametrize("design", [dict(positions="per-head"), dict(turned=8, amplitude=-1.5)], ids=str)
def test_an_unusual_rotation_is_right_too(design, engine, tmp_path):
    source, folder = converted(tmp_path, **design)
    assert compared(engine, source, folder)[0] < 3e-3
    assert any(op.type == "RoPE" for op in ops_of(folder)) == ("amplitude" in design)


@pytest.mark.parametrize("length", [100, 101])
def test_angles_that_change_with_the_length_come_from_tables_too(length, engine, tmp_path):
    source, folder = converted(tmp_path, positions="by length", computes_angles=True)
    engine("load", str(folder), {})
    assert measure_logits(engine("logits", [IDS[:length]]), Reference(source).logits(IDS[:length])[-1:])[0] < 3e-3
    assert not [op for op in ops_of(folder) if op.type == "UnaryOp" and op.main.kind.name == "COS"]


def test_the_residual_stream_stays_packed(tmp_path):
    counts = [Counter(op.type for op in ops_of(converted(tmp_path / str(n), windows=(0,) * n)[1])) for n in (1, 3)]
    assert all(counts[0][kind] == counts[1][kind] for kind in ("ConvertTensor", "Reshape", "GatherV2"))


def test_only_the_last_logits_are_computed_unless_all_are_asked_for(engine, tmp_path):
    source, folder = converted(tmp_path)
    kinds = [op.type for op in ops_of(folder) if op.type in ("StridedSlice", "Convolution")]
    assert kinds[-2:] == ["StridedSlice", "Convolution"]
    engine("load", str(folder), {"all_logits": True})
    np.testing.assert_allclose(engine("logits", [IDS]), Reference(source).logits(IDS), atol=0.01)


FAULTS = [
    (dict(fault="softcap"), "Tanh", "caps attention's scores"),
    (dict(fault="softcap", attention="group"), "GroupQueryAttention", "caps attention's scores"),
    (dict(fault="clip"), "Clip", "applies Clip inside attention"),
    (dict(fault="alibi"), "MatMul", "ALiBi"),
    (dict(fault="alibi", attention="standard"), "Attention", "ALiBi"),
    (dict(fault="bidirectional"), "MatMul", "sees later tokens"),
    (dict(fault="chunks"), "MatMul", "neither causal nor a sliding window"),
    (dict(fault="tiled"), "MatMul", "does not give the values of causal softmax attention"),
    (dict(fault="forgets"), "MatMul", "no output is the cache 'past_key_values.0.key'"),
    (dict(windows=(8, 200)), "MatMul", "window is 200 and another's is 8"),
    *(
        (dict(mixers=("delta",), fault=fault), "LinearAttention", "not the gated delta rule")
        for fault in ("bias", "linear", "decay by key")
    ),
    (dict(embedding="twice"), "Gather", "reads the token ids"),
]


@pytest.mark.parametrize(("design", "operator", "cause"), FAULTS, ids=[str(row[0]) for row in FAULTS])
def test_what_the_engine_cannot_compute_is_refused(design, operator, cause, tmp_path):
    with pytest.raises(onnx2mnn.RefusedError, match=cause) as refused:
        converted(tmp_path, **design)
    assert refused.value.problems[0].node.startswith(operator)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def _add_state(graph):
    graph.input.append(helper.make_tensor_value_info("past_conv.0", FLOAT, [1, 64, 3]))


def _fix_length(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1


def _rename_logits(graph):
    graph.output[0].name = next(node for node in graph.node if node.output == ["logits"]).output[0] = "scores"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (_add_state, "input 'past_conv.0'"),
        (_fix_length, "fixed length 1"),
        (_rename_logits, "no output named 'logits'"),
    ],
)
def test_another_interface_is_refused(edit, cause, tmp_path):
    source = write_source(tmp_path / "source")
    model = onnx.load(source / "model.onnx")
    edit(model.graph)
    onnx.save(model, source / "model.onnx")
    with pytest.raises(onnx2mnn.RefusedError, match=cause):
        onnx2mnn.convert_llm(source, tmp_path / "out")


def test_convert_points_to_llm(tmp_path):
    source = write_source(tmp_path / "source")
    notes = onnx2mnn.convert(source / "model.onnx", tmp_path / "plain.mnn").notes
    assert ["`onnx2mnn llm`" in note.text for note in notes if note.topic == "llm"] == [True]
