import numpy as np
import pytest

from onnx2mnn.converter.convert import check_model
from onnx2mnn.transforms.options import Options
from tests.support import assert_converts, assert_refused, model_of, op_counts


def test_layers_share_one_mask_and_do_not_repeat_grouped_heads():
    text = """g (float[b,4,n,8] q, float[b,2,n2,8] k, bool[n,n2] mask) => (float[b,4,n,8] y) {
        h = Attention <is_causal = 1> (q, k, k, mask)
        y = Attention <is_causal = 1> (h, k, k, mask) }"""
    one = text.replace("h = Attention <is_causal = 1> (q, k, k, mask)", "h = Identity(q)")
    counts = [op_counts(assert_converts(model, opset=23)) for model in (one, text)]
    assert counts[1]["MatMul"] == 4
    assert all(counts[0][op] == counts[1][op] for op in ("Select", "BroadcastTo", "Tile", "Concat"))


def test_a_query_that_sees_no_key_gives_zeros():
    text = "g (float[1,1,2,4] q, float[1,1,3,4] k, bool[2,3] m) => (float[1,1,2,4] y) { y = Attention(q, k, k, m) }"
    assert_converts(text, {"m": [[0, 0, 0], [1, 0, 1]]}, opset=23)


def test_masked_weights_are_exactly_zero_and_so_not_denormal():
    text = """g (float[1,1,2,4] q, float[1,1,16,4] k, float[1,1,16,1] v, bool[2,16] m) => (float[1,1,2,1] y) {
        y = Attention(q, k, v, m) }"""
    seen = np.arange(16) % 2
    assert_converts(text, {"m": [seen, seen], "v": np.where(seen, 1, 3e38).reshape(1, 1, 16, 1)}, opset=23)


def test_unmasked_weights_go_straight_into_their_product():
    text = "g (float[1,2,3,4] q) => (float[1,2,3,4] y) { y = Attention(q, q, q) }"
    assert "ReLU" not in op_counts(assert_converts(text, opset=23))


def test_flex_attention_runs_its_modifiers():
    model = model_of("""g (float[1,4,n,8] q, float[1,2,5,8] k) => (float[1,4,n,8] y) {
        y = ai.onnx.preview.FlexAttention <
            score_mod = s (float[1,4,n,5] a) => (float[1,4,n,5] b) { b = Tanh(a) },
            prob_mod = p (float[1,4,n,5] c) => (float[1,4,n,5] d) { d = Sqrt(c) }> (q, k, k) }""")
    model.opset_import.add(domain="ai.onnx.preview", version=1)
    assert_converts(model, {"n": 1}, {"n": 3}, onnxruntime_fails="It has no FlexAttention.")


def test_multi_head_attention_follows_beams_through_a_cache_of_fixed_size():
    text = """g (float[4,1,8] q, float[4,1,8] k, float[4,1,8] v, float[4,2,6,4] pk, float[4,2,6,4] pv, int32[1] n,
        int32[2,2,6] beams) => (float[4,1,8] y) {
        y, keys, values = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v, "", "", "", pk, pv, n, beams) }"""
    beams = np.random.default_rng(0).integers(0, 2, (2, 2, 6))
    assert_converts(text, {"n": [3], "beams": beams}, {"n": [5], "beams": beams})


@pytest.mark.parametrize("inputs", ["qkv", "q, kv"])
def test_multi_head_attention_takes_packed_operands(inputs):
    text = f"""g (float[2,3,2,3,4] qkv, float[2,3,8] q, float[2,5,2,2,4] kv) => (float[2,3,8] y) {{
        y = com.microsoft.MultiHeadAttention <num_heads = 2> ({inputs}) }}"""
    assert_converts(text, onnxruntime_fails="It takes packed operands only on GPUs.")


def group_query(attributes="", inputs="", declared="", outputs="", cache="float[2,1,p,16]"):
    return f"""g (float[2,s,32] q, float[2,s,16] k, float[2,s,16] v, {cache} pk, {cache} pv, int32[2] last,
        int32 total {declared}) => (float[2,s,32] y, {cache} keys, {cache} values {outputs and ", float[a,b,c,d] qk"})
        {{ y, keys, values {outputs} = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1 {attributes}>
            (q, k, v, pk, pv, last, total {inputs}) }}"""


PROMPT, TOKEN = {"s": 4, "p": 6, "last": [3, 1], "total": 4}, {"s": 1, "p": 6, "last": [4, 2], "total": 5}


@pytest.mark.parametrize("attributes", ["", ", causal = 0", ", local_window_size = 2"])
def test_group_query_attention_takes_a_padded_prompt_and_then_a_token(attributes):
    assert_converts(group_query(attributes), PROMPT, TOKEN)


@pytest.mark.parametrize("length", ["0", "n"])
@pytest.mark.parametrize("attributes", ["", ", local_window_size = 2", ", do_rotary = 1"])
def test_group_query_attention_reads_a_cache_that_another_layer_fills(attributes, length):
    text = group_query(attributes, ", cos, sin" * ("rotary" in attributes)).replace("2,s,16", f"2,{length},16")
    runs = [PROMPT | {"n": 0}, TOKEN | {"n": 0}, *[PROMPT | {"n": 4}, TOKEN | {"n": 1}] * (length == "n")]
    assert_converts(text, *runs, weights={"cos": (6, 8), "sin": (6, 8)})
    chunk = {"s": 2, "n": 0, "p": 6, "last": [4], "total": 5}
    assert_converts(text.replace("[2", "[1"), chunk, weights={"cos": (6, 8), "sin": (6, 8)})


@pytest.mark.parametrize("mode", [1, 2])
def test_group_query_attention_gives_its_scores(mode):
    assert_converts(group_query(f", qk_output = {mode}", outputs=", qk"), PROMPT | {"last": [3, 3]}, TOKEN)


@pytest.mark.parametrize(("bits", "cache"), [(8, "int8[2,1,p,16]"), (4, "uint8[2,1,p,8]")])
def test_group_query_attention_keeps_a_quantised_cache(bits, cache):
    attributes = f', kv_cache_bit_width = {bits}, k_quant_type = "PER_TENSOR", v_quant_type = "PER_TENSOR"'
    text = group_query(attributes, ', "", "", "", "", "", scale, scale', cache=cache)
    assert_converts(text, PROMPT, TOKEN, weights={"scale": np.float32([0.25])})


def test_group_query_attention_normalises_queries_and_keys():
    text = group_query(inputs=', "", "", "", "", "", "", "", qn, kn')
    assert_converts(
        text, PROMPT, TOKEN, weights={"qn": (16,), "kn": (16,)}, onnxruntime_fails="It normalises only on GPUs."
    )


def test_group_query_attention_takes_a_count_of_queries_for_each_entry():
    text = group_query(inputs=', ""' * 9 + ", counts", declared=", int32[2] counts")
    assert_converts(
        text,
        {"s": 3, "p": 6, "last": [4, 2], "total": 5, "counts": [3, 1]},
        onnxruntime_fails="Its CPU kernel gives other values with counts.",
    )


def test_group_query_attention_runs_in_a_session_if_its_total_is_a_size():
    text = (
        group_query()
        .replace("int32 total", "int32[2,t] mask")
        .replace("y, keys, values  =", "t = Shape <start = 1> (mask) total = Cast <to = 6> (t) y, keys, values =")
    )
    result = check_model(model_of(text), Options())
    assert not result.problems
    assert "module-api" not in [note.topic for note in result.notes]


@pytest.mark.parametrize("attribute", ["do_rotary", "past_present_share_buffer"])
def test_what_only_gpus_define_is_refused_by_name(attribute):
    text = f"""g (float[1,2,4] x, float[4,12] w) => (float[1,2,4] y) {{
        y = com.microsoft.Attention <num_heads = 2, {attribute} = 1> (x, w) }}"""
    assert_refused(text, attribute)


@pytest.mark.parametrize("heads", [0, -1, 3])
def test_heads_that_do_not_fit_are_refused(heads):
    text = f"""g (float[1,2,4] x) => (float[1,2,4] y) {{
        y = Attention <q_num_heads = 2, kv_num_heads = {heads}> (x, x, x) }}"""
    assert_refused(text, "heads", opset=23)


@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, bias)",
        "y = com.microsoft.FastGelu(x)",
        "y = com.microsoft.FastGelu(x, bias)",
        "y = com.microsoft.QuickGelu(x)",
        "y = com.microsoft.QuickGelu <alpha = 1.0> (x)",
        "y = com.microsoft.BiasAdd(x, bias, x)",
        "y = com.microsoft.BiasSplitGelu(x, bias)",
        "y = SimplifiedLayerNormalization(x, bias)",
        "z, y = SimplifiedLayerNormalization <axis = 1, epsilon = 0.1> (x, bias)",
    ],
)
def test_fused_activations_and_norms(node):
    text = f"g (float[2,n,8] x) => (float[a,b,c] y) {{ {node} }}"
    why = "It has this operator only on GPUs." if "BiasAdd" in node or "BiasSplitGelu" in node else ""
    assert_converts(text, {"n": 3}, {"n": 1}, weights={"bias": (8,)}, onnxruntime_fails=why)


@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"Softsign"',
        '"LeakyRelu", activation_alpha = 0.3',
        '"HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4',
        '"Selu", activation_alpha = 1.5, activation_gamma = 1.1',
    ],
)
def test_fused_gemm(activation):
    text = f"""g (float[n,4] x) => (float[n,5] y) {{
        y = com.microsoft.FusedGemm <transB = 1, alpha = 0.5, activation = {activation}> (x, w, c) }}"""
    assert_converts(text, weights={"w": (5, 4), "c": (5,)})
