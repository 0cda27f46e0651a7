"""The rewrites for speed, on the graphs that exporters write, at sizes that change from call to call."""

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.transforms.backend.kernels import blocking
from tests.support import assert_converts, convert_text, model_of, op_counts

FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
SMALL = {"w": (8, 8, 1, 1), "w2": (8, 8, 1, 1)}


@pytest.mark.parametrize("size", ["20,20", "H,W"])
def test_a_block_from_tensorflow_keeps_only_the_transpositions_at_its_ends(size):
    text = f"""g (float[N,{size},8] x) => (y) <int64[8] pads = {{0,0,0,0,0,1,1,0}}, int64[2] image = {{1,2}}> {{
        t = {FIRST}(x) c = Conv(t, w) n = {LAST}(c)
        scaled = Mul(n, gamma) shifted = Add(scaled, gamma) h = HardSwish(shifted) p = Pad(h, pads)
        pt = {FIRST}(p) d = Conv<group=8, strides=[2,2]>(pt, depthwise) dn = {LAST}(d) r = Relu(dn)
        m = ReduceMean(r, image) mt = {FIRST}(m) e = Conv(mt, w) en = {LAST}(e) gate = Sigmoid(en)
        gated = Mul(r, gate) left, right = Split<axis=3, num_outputs=2>(gated) joined = Concat<axis=-1>(right, left)
        total = Add(joined, r) tt = {FIRST}(total) last = Conv(tt, w) y = {LAST}(last) }}"""
    weights = {"w": (8, 8, 1, 1), "depthwise": (8, 1, 3, 3), "gamma": (8,)}
    counts = op_counts(assert_converts(text, {"N": 2, "H": 9, "W": 8}, {"N": 1, "H": 40, "W": 3}, weights=weights))
    assert (counts["Permute"], counts["ReLU"]) == (2 + (size == "H,W"), 0)  # a long mean turns its tiles
    assert size == "H,W" or not counts["Padding"]


@pytest.mark.parametrize("shape", [(6, 1, 1), (5, 1), (6, 5, 8), (1, 1, 1, 8), (1,)])
def test_a_constant_is_turned_with_the_image(shape):
    text = f"g (float[N,8,6,5] x) => (y) {{ c = Conv(x, w) n = {LAST}(c) s = Sub(k, n) y = {FIRST}(s) }}"
    assert not op_counts(assert_converts(text, {"N": 2}, weights={"w": (8, 8, 1, 1), "k": shape}))["Permute"]


def test_a_convolution_with_a_second_user_is_not_computed_twice():
    text = f"g (float[1,8,6,5] x) => (y, n) {{ c = Conv(x, w) n = {LAST}(c) y = Relu(n) }}"
    assert op_counts(assert_converts(text, weights={"w": (8, 8, 1, 1)}))["Convolution"] == 1


@pytest.mark.parametrize("keep", [0, 1])
def test_a_mean_from_tensorflow_is_written_as_one_from_pytorch(keep):
    text = "g (float[N,8,40,30] x) => (y) <int64[2] axes = {%s}> { c = Conv(x, w) %s }"
    last = text % ("1,2", f"n = {LAST}(c) y = ReduceMean<keepdims={keep}>(n, axes)")
    first = text % ("2,3", f"y = ReduceMean<keepdims={keep}>(c, axes)")
    ours, theirs = (op_counts(assert_converts(m, {"N": 2}, {"N": 1}, weights=SMALL)) for m in (last, first))
    assert ours["Pooling"] == theirs["Pooling"] > 0 and ours["Reduction"] == theirs["Reduction"]


@pytest.mark.parametrize("before", ["s = Identity(x)", "s = Concat<axis=2>(x, x)", 's = Pad<mode="edge">(x, pads)'])
def test_a_signal_is_cut_into_frames_at_every_length(before):
    text = f"g (float[N,1,L] x) => (y) <int64[6] pads = {{0,0,5,0,0,9}}> {{ {before} y = Conv<strides=[32]>(s, w, b) }}"
    sizes = (1, 64), (2, 95), (0, 96), (1, 1024), (32, 1024), (3, 1025), (1, 512), (2, 1010)  # some have 32 frames
    net = assert_converts(text, *({"N": n, "L": length} for n, length in sizes), weights={"w": (5, 1, 64), "b": (5,)})
    assert [op.main.geometry.input_count for op in net.ops if op.type == "Convolution"] == [32]


def test_a_bank_of_filters_is_stored_once_for_all_of_its_hops(tmp_path):
    layers = " ".join(f"y{hop} = Conv<strides=[{hop}]>(x, w)" for hop in (4, 16, 64))
    text, weights = f"g (float[N,1,L] x) => (y4, y16, y64) {{ {layers} }}", {"w": (64, 1, 256)}
    assert_converts(text, {"N": 2, "L": 256}, {"N": 1, "L": 1023}, weights=weights)
    assert convert_text(text, tmp_path, weights=weights).stat().st_size < 1.2 * 4 * 64 * 256


@pytest.mark.parametrize("attributes", ["strides=[32], pads=[3,0]", "strides=[32], dilations=[2]", "strides=[16]"])
def test_other_signals_are_not_cut_into_frames(attributes):
    text = f"g (float[1,1,300] x) => (y) {{ y = Conv<{attributes}>(x, w) }}"
    net = assert_converts(text, weights={"w": (5, 1, 64)})
    assert [op.main.geometry.input_count for op in net.ops if op.type == "Convolution"] == [1]


def test_tiles_of_attention_may_be_of_unequal_length():
    text = """g (float[2,2,800,8] q, float[2,2,8,700] k, float[2,2,700,4] v) => (y) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    assert op_counts(assert_converts(text))["Softmax"] == 2 * 3


GROUPED = """g (float[B,6,S,4] q, float[B,2,T,4] k, float[B,2,T,4] v, float[L] ruler) => (y)
    <int64[1] third = {2}, int64[2] groups = {2,3}, int64[1] heads = {6}, int64[1] depth = {4}, float root = {0.7}> {
    batch = Shape<end=1>(q) length = Shape(ruler)
    wide = Concat<axis=0>(batch, groups, length, depth) flat = Concat<axis=0>(batch, heads, length, depth)
    ku = Unsqueeze(k, third) ke = Expand(ku, wide) kr = Reshape<allowzero=1>(ke, flat)
    vu = Unsqueeze(v, third) ve = Expand(vu, wide) vr = Reshape<allowzero=1>(ve, flat)
    kt = Transpose<perm=[0,1,3,2]>(kr) qs = Mul(q, root) ks = Mul(kt, root)
    scores = MatMul(qs, ks) p = Softmax(scores) y = MatMul(p, vr) }"""


def test_grouped_queries_are_right_at_every_size():
    sizes = (
        (2, 3, 5, 5),
        (1, 1, 7, 7),
        (3, 2, 1, 4),
        (1, 0, 3, 3),
        (1, 1, 1, 1),
        (2, 30, 33, 33),
    )  # one broadcasts a key
    net = assert_converts(GROUPED, *(dict(zip("BSTL", run)) for run in sizes))
    assert not op_counts(net)["Permute"]
    assert [op.main.transpose_b for op in net.ops if op.type == "MatMul"] == [True, False]


def test_a_reshape_that_cuts_the_repeated_matrices_anew_is_left_alone():
    text = """g (float[1,6,3,5] q, float[1,2,1,4,5] k) => (y) <int64[5] wide = {1,2,3,4,5}, int64[4] flat = {1,6,5,4}> {
        e = Expand(k, wide) r = Reshape(e, flat) y = MatMul(q, r) }"""
    assert_converts(text)


def test_heads_that_are_repeated_in_turn_are_not_grouped():
    text = """g (float[1,6,3,4] q, float[1,1,2,4,5] k) => (y) <int64[5] wide = {1,3,2,4,5}, int64[4] flat = {1,6,4,5}> {
        e = Expand(k, wide) r = Reshape(e, flat) y = MatMul(q, r) }"""
    assert_converts(text)


DENSE = "g (float[N,256] x) => (y) { p = MatMul(x, w) s = Add(p, bias) y = Relu(s) }"
WIDE = {"w": (256, 4211), "bias": (4211,)}


@pytest.fixture(autouse=True)
def smaller_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(blocking, "_LARGEST_WHOLE", 1 << 20)


@pytest.mark.parametrize(
    ("options", "blocks"), [({}, 2), ({"fp16": True}, 2), ({"weight_bits": 8}, 1), ({"target": "gpu"}, 1)]
)
def test_only_float_weights_on_a_cpu_are_cut_into_blocks(options, blocks):
    net = assert_converts(DENSE, {"N": 3}, {"N": 0}, {"N": 25}, weights=WIDE, atol=1 if options else None, **options)
    convolutions = [op.main for op in net.ops if op.type == "Convolution"]
    assert len(convolutions) == blocks and all(conv.geometry.relu for conv in convolutions)
    assert all(bool(conv.coded) == bool(options.keys() - {"target"}) for conv in convolutions)


def test_weights_that_arrive_in_half_precision_stay_so_in_blocks():
    text = "g (float[N,256] x) => (y) { f = Cast<to=1>(w) y = MatMul(x, f) }"
    w = (np.random.default_rng(0).standard_normal((256, 4211)) / 16).astype(np.float16)
    net = assert_converts(text, {"N": 2}, weights={"w": w})
    assert [bool(op.main.coded) for op in net.ops if op.type == "Convolution"] == [True, True]


def test_a_weight_that_is_also_an_embedding_is_stored_once(tmp_path):
    text = "g (int64[N] ids) => (y) { x = Gather(w, ids) t = Transpose(w) y = MatMul(x, t) }"
    done = onnx2mnn.convert(model_of(text, weights={"w": (4211, 256)}), tmp_path / "model.mnn")
    assert done.path.stat().st_size < 1.1 * 4211 * 256 * 4


BRANCHES = """g (float[N,8,H,W] x) => (y) {
    a = Conv(x, w) b = HardSwish(a) c = Conv(b, w) d = HardSwish(c) e = Conv(b, w2) f = HardSwish(e) y = Add(d, f) }"""


def test_each_hard_swish_follows_a_tiny_op_of_its_own():
    runs = {"N": 1, "H": 4, "W": 6}, {"N": 0, "H": 2, "W": 2}, {"N": 2, "H": 1, "W": 1}
    ops = assert_converts(BRANCHES, *runs, weights=SMALL).ops
    pairs = [(ops[at - 1], op) for at, op in enumerate(ops) if op.type == "UnaryOp"]
    assert [(before.type, before.outputs[0] == op.inputs[1]) for before, op in pairs] == [("BinaryOp", True)] * 3


def test_the_tiny_op_may_be_empty():
    text = """g (float[1,8,H,6] x, float[1,8,4,6] z) => (y) {
        j = Concat<axis=2>(x, z) c = Conv(j, w) y = HardSwish(c) }"""
    net = assert_converts(text, {"H": 0}, {"H": 4}, {"H": 0}, weights=SMALL)
    assert [len(op.inputs) for op in net.ops if op.type == "UnaryOp"] == [2]


def test_hard_swish_in_a_loop_and_before_it():
    text = """g (float[N,8,H,6] x, int64 n) => (y) { c = Conv(x, w) h = HardSwish(c) y = Loop(n, "", h) <body =
        b (int64 i, bool go, float[N,8,H,6] s) => (bool on, float[N,8,H,6] t) {
            on = Identity(go) a = Add(h, s) d = Conv(a, w2) t = HardSwish(d) }> }"""
    assert_converts(text, {"N": 1, "H": 4, "n": 2}, {"N": 2, "H": 1, "n": 0}, weights=SMALL)


@pytest.mark.parametrize("options", [{"target": "arm-fp16"}, {"target": "gpu"}, {"target_version": "3.0"}])
def test_other_targets_get_a_plain_hard_swish(options):
    net = assert_converts(BRANCHES, {"N": 1, "H": 4, "W": 6}, weights=SMALL, **options)
    assert [len(op.inputs) for op in net.ops if op.type == "UnaryOp"] == [1] * 3


def test_the_tiny_ops_do_not_come_back_to_onnx(tmp_path):
    onnx2mnn.convert(model_of(BRANCHES, weights=SMALL), tmp_path / "model.mnn")
    onnx2mnn.to_onnx(tmp_path / "model.mnn", tmp_path / "back.onnx")
    operators = [node.op_type for node in onnx.load(tmp_path / "back.onnx").graph.node]
    assert "Max" not in operators and "Slice" not in operators
