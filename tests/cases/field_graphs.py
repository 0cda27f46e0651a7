"""Field cases of whole graphs: control flow, randomness, quantisation, interfaces, old opsets and fusions."""

import numpy as np
import onnx
from onnx import helper

from tests.cases.field_spec import INT64_MAX, case, integers, uniform

# fmt: off
# ---- Recurrent layers and control flow

# A GRU whose state is an input and an output, with the reset gate applied after the linear step.
case("gru_state_input", 14, """(float[T,2,3] x, float[1,2,5] h0) => (y, h) {
    y, h = GRU<hidden_size=5, linear_before_reset=1>(x, w, r, b, "", h0)
}""", dict(T=4), dict(T=1), weights=dict(w=(1, 15, 3), r=(1, 15, 5), b=(1, 30)))

# A bidirectional LSTM whose two directions are merged and fed to a MatMul.
case("lstm_bidirectional", 11, """(float[T,N,3] x) => (y, h, c) <int64[3] merged = {0,0,10}> {
    steps, h, c = LSTM<hidden_size=5, direction="bidirectional">(x, w, r, b)
    t = Transpose<perm=[0,2,1,3]>(steps)
    both = Reshape(t, merged)
    y = MatMul(both, fc)
}""", dict(T=4, N=1), dict(T=3, N=2), weights=dict(w=(2, 20, 3), r=(2, 20, 5), b=(2, 40), fc=(10, 3)))

# A GRU with Relu in place of Tanh, whose activations must not be ignored.
case("gru_relu_activation", 13, """(float[3,1,4] x, float[1,1,5] h0) => (y, h) {
    y, h = GRU<hidden_size=5, activations=["Sigmoid","Relu"]>(x, w, r, b, "", h0)
}""", weights=dict(w=(1, 15, 4), r=(1, 15, 5), b=(1, 30)))

# A streaming model: caches come in, are shifted or passed on, and go out under new names.
case("streaming_caches", 13, """(float[1,3,T] x, float[1,3,2] cache, float[1,3] total) => (y, new_cache, new_total)
    <int64[1] start = {-2}, int64[1] last = {-1}> {
    joined = Concat<axis=2>(cache, x)
    y = Conv<kernel_shape=[3], group=3>(joined, w)
    new_cache = Slice(joined, start, end, last)
    sum = ReduceSum<keepdims=0>(y, last)
    new_total = Add(total, sum)
}""", dict(T=4), dict(T=1), weights=dict(w=(3, 1, 3), end=[INT64_MAX]))

# An LSTM inside an If branch, with its weights in the outer graph.
case("lstm_inside_if", 16, """(float[2,1,3] x, float[1,1,4] h0, int64 rate) => (float[1,1,4] y) <int64 wide = {16000}> {
    is_wide = Equal(rate, wide)
    y = If(is_wide) <
        then_branch = a () => (float[1,1,4] h) { steps, h = LSTM<hidden_size=4>(x, w, r, b, "", h0, h0) },
        else_branch = b () => (float[1,1,4] halved) {
            half = Constant<value = float {0.5}>()
            halved = Mul(h0, half)
        }>
}""", dict(rate=16000), dict(rate=8000), weights=dict(w=(1, 16, 3), r=(1, 16, 4), b=(1, 32)))

# A while loop: no trip count, only a condition.
case("loop_without_trip_count", 13, """(float[3] x) => (float[3] y) <bool go = {1}, float limit = {40}> {
    y = Loop("", go, x) <body = b (int64 i, bool c, float[3] v) => (bool again, float[3] next) {
        next = Add(v, v)
        sum = ReduceSum<keepdims=0>(next)
        again = Less(sum, limit)
    }>
}""", dict(x=[1, 2, 0.5]), dict(x=[30, 1, 2]))

# ---- Random operators

# RandomUniform must honour its bounds: every number drawn lies in [2.1, 2.9).
case("random_uniform_bounds", 13, """(float[4,50] x) => (y, varies) {
    r = RandomUniform<shape=[4,50], low=2.1, high=2.9>()
    two = Floor(r)
    y = Mul(x, two)
    top = ReduceMax<axes=[1], keepdims=0>(r)
    bottom = ReduceMin<axes=[1], keepdims=0>(r)
    same = Equal(top, bottom)
    varies = Not(same)
}""")

# RandomNormalLike follows a run-time shape and its mean and scale: large samples round to 3 and 2.
case("random_normal_like_dynamic", 15, """(float[2,T] x) => (mean, spread, size) {
    r = RandomNormalLike<mean=3.0, scale=2.0>(x)
    size = Shape(r)
    m = ReduceMean<axes=[1]>(r)
    mean = Round(m)
    d = Sub(r, m)
    square = Mul(d, d)
    v = ReduceMean<axes=[1]>(square)
    s = Sqrt(v)
    spread = Round(s)
}""", dict(T=2000), dict(T=3000))

# Two unseeded nodes are independent: twice the mean product of their draws rounds to 0, and to 2 if they are equal.
case("random_nodes_independent", 15, """(float[T] x) => (overlap) <float two = {2.0}> {
    a = RandomNormalLike(x)
    b = RandomNormalLike(x)
    product = Mul(a, b)
    mean = ReduceMean(product)
    scaled = Mul(mean, two)
    overlap = Round(scaled)
}""", dict(T=3000), dict(T=5000))

# The seed is a float attribute, and different seeds give independent draws.
case("random_seeds_differ", 15, """(float[1] x) => (overlap) <float two = {2.0}> {
    a = RandomNormal<shape=[4000], seed=1.0>()
    b = RandomNormal<shape=[4000], seed=2.0>()
    product = Mul(a, b)
    mean = ReduceMean(product)
    scaled = Mul(mean, two)
    rounded = Round(scaled)
    overlap = Add(rounded, x)
}""")

# Each iteration draws anew: a sum of four draws has variance 4, and 16 if they repeat.
case("random_in_loop", 15, """(float[T] x) => (float[1] variance) <int64 four = {4}, bool yes = {1}> {
    zero = Sub(x, x)
    total = Loop(four, yes, zero) <body = step (int64 i, bool go, float[T] sum) => (bool again, float[T] next) {
        again = Identity(go)
        r = RandomNormalLike(sum)
        next = Add(sum, r)
    }>
    square = Mul(total, total)
    mean = ReduceMean(square)
    variance = Round(mean)
}""", dict(T=20000))

# RandomUniformLike takes only the shape of an integer input; dtype gives the type.
case("random_uniform_like_dtype", 15, """(int64[B,2000] ids) => (mean) {
    r = RandomUniformLike<dtype=1, low=4.0, high=10.0>(ids)
    m = ReduceMean<axes=[1]>(r)
    mean = Round(m)
}""", dict(B=1), dict(B=3))

# Multinomial takes logits: the share of the second class in each row, in tenths.
case("random_multinomial", 15, """(float[2,2] logits) => (float[2,1] shares) <float ten = {10.0}> {
    classes = Multinomial<sample_size=20000>(logits)
    picked = Cast<to=1>(classes)
    share = ReduceMean<axes=[1]>(picked)
    scaled = Mul(share, ten)
    shares = Round(scaled)
}""", dict(logits=np.log([[8, 2], [3, 7]])))

# ---- Quantised models and stored weights

# Quantize and dequantize pairs around a Conv, per channel for the weights; the scales rule out rounding ties.
case("qdq_conv_per_channel", 13, """(float[1,3,5,5] x) => (y) <float xs = {0.03125}, uint8 xz = {120},
    float[5] ws = {0.0078125,0.015625,0.0078125,0.03125,0.015625}, int8[5] wz = {0,0,0,0,0},
    float ys = {0.125244140625}, uint8 yz = {100}> {
    xq = QuantizeLinear(x, xs, xz)
    xd = DequantizeLinear(xq, xs, xz)
    wd = DequantizeLinear<axis=0>(w, ws, wz)
    c = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(xd, wd)
    yq = QuantizeLinear(c, ys, yz)
    y = DequantizeLinear(yq, ys, yz)
}""", weights=dict(w=integers(-127, 128, 5, 3, 3, 3, dtype=np.int8)))

# Dynamic quantisation: ConvInteger with a run-time zero point, which is also the value that pads.
case("conv_integer_dynamic", 13, """(float[1,3,5,5] x) => (y) <uint8 wz = {128}, float ws = {0.01}> {
    xq, xs, xz = DynamicQuantizeLinear(x)
    c = ConvInteger<kernel_shape=[3,3], pads=[1,1,1,1]>(xq, w, xz, wz)
    f = Cast<to=1>(c)
    scale = Mul(xs, ws)
    y = Mul(f, scale)
}""", weights=dict(w=integers(0, 256, 4, 3, 3, 3, dtype=np.uint8)))

# Weights in a file beside the model, at several offsets, as every model above 2 GB has them.
case("external_data", 17, """(int64[1,4] ids) => (y) {
    e = Gather(table, ids)
    m = MatMul(e, w)
    y = Add(m, b)
}""", dict(ids=integers(0, 20, 1, 4)), weights=dict(table=(20, 6), w=(6, 7), b=(7,)),
    edit=lambda model: onnx.external_data_helper.convert_model_to_external_data(
        model, location="weights.bin", size_threshold=0))

# ---- Inputs, outputs and names

# An input that reaches an output through Identity alone: both names must survive.
case("input_identity_output", 13, """(float[1,4] x, float[1,4] state_in) => (y, state_out) {
    state_out = Identity(state_in)
    y = Add(x, state_in)
}""")

# Outputs made by nodes that converters rewrite or remove must keep their names.
case("output_names_survive_rewrites", 12, """(float[1,3,4,4] x) => (anchors, scores)
    <float low = {0}, float high = {6}> {
    c = Conv<kernel_shape=[1,1]>(x, w)
    anchors = Clip(c, low, high)
    s = Sigmoid(x)
    d = Dropout(s)
    scores = Identity(d)
}""", weights=dict(w=uniform(-4, 4, 5, 3, 1, 1)))

# An output that a later node also reads.
case("output_also_consumed", 11, """(float[2,3,5,5] x) => (heat, peaks) {
    c = Conv<kernel_shape=[1,1]>(x, w)
    heat = Sigmoid(c)
    peaks = MaxPool<kernel_shape=[3,3], strides=[1,1], pads=[1,1,1,1]>(heat)
}""", weights=dict(w=(5, 3, 1, 1)))

# One value feeds two outputs, and two identical nodes feed two more.
case("one_value_two_outputs", 13, """(float[2,3] x) => (a, b, c, d) {
    t = Tanh(x)
    a = Identity(t)
    b = Identity(t)
    c = Abs(x)
    d = Abs(x)
}""")


def list_initializers_as_inputs(model: onnx.ModelProto) -> None:
    model.ir_version = 3
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer)


# In IR version 3 every initializer is also listed as a graph input.
case("initializers_listed_as_inputs", 8, """(float[1,3,4,4] x) => (y) <int64[2] flat = {1,-1}> {
    c = Conv<kernel_shape=[3,3]>(x, w, b)
    r = Reshape(c, flat)
    y = Gemm<transB=1, alpha=0.5, beta=2.0>(r, fc, bias)
}""", weights=dict(w=(5, 3, 3, 3), b=(5,), fc=(3, 20), bias=(3,)), edit=list_initializers_as_inputs)

# Names with slashes, colons, spaces and non-ASCII letters, some of which differ only in punctuation.
case("awkward_names", 13, """(float[2,3] "输入:0", float[2,3] "onnx::Add_1") => ("/head/out.0", "résultat final") {
    "a/b" = Add("输入:0", "onnx::Add_1")
    "a:b" = Mul("输入:0", "onnx::Add_1")
    "a_b" = Sub("a/b", "a:b")
    "/head/out.0" = Relu("a_b")
    "résultat final" = Max("a/b", "a:b")
}""")

# Inputs and outputs of rank 0 stay rank 0.
case("scalar_inputs_and_outputs", 13, """(float[N] x, float gain, int64 at) => (total, item) {
    scaled = Mul(x, gain)
    total = ReduceSum<keepdims=0>(scaled)
    item = Gather(scaled, at)
}""", dict(N=5, at=3), dict(N=1, at=0))

# ---- Older opsets

# Before opset 13, Softmax and LogSoftmax flatten every axis from `axis` on, which defaults to 1.
case("softmax_opset11_flattens", 11, """(float[2,3,4,5] x) => (y, z) {
    y = Softmax(x)
    z = LogSoftmax<axis=2>(x)
}""")

# In opset 9, Clip, Pad, Slice and TopK take attributes instead of inputs.
case("opset9_attributes", 9, f"""(float[2,3,6] x) => (clipped, float[2,3,5] y, best, index) {{
    clipped = Clip<max=0.5>(x)
    p = Pad<pads=[0,1,0,0,0,2], value=-1.5>(x)
    y = Slice<starts=[-5,0], ends=[{INT64_MAX},-1], axes=[2,1]>(p)
    best, index = TopK<k=2, axis=1>(x)
}}""")

# In opset 9, Upsample takes its scales as an input, here computed from a run-time shape.
case("upsample_opset9_runtime_scales", 9, """(float[1,2,H,W] x) => (float[1,2,8,12] y) <float[4] target = {1,2,8,12}> {
    s = Shape(x)
    size = Cast<to=1>(s)
    scales = Div(target, size)
    y = Upsample<mode="linear">(x, scales)
}""", dict(H=4, W=3), dict(H=2, W=6))

# Opset 10 Resize has scales second and asymmetric coordinates, unlike every later version's default.
case("resize_opset10", 10, """(float[1,3,4,6] x) => (y, z) <float[4] scales = {1,1,2,1.5}> {
    y = Resize<mode="linear">(x, scales)
    z = Resize<mode="nearest">(x, scales)
}""")

# ---- Channel packing

# Five channels and a batch above one, reshaped and flattened straight after a Conv.
case("odd_channels_reshape", 13, """(float[N,3,4,3] x) => (y, z) <int64[3] rows = {0,-1,4}> {
    c = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, w, b)
    y = Reshape(c, rows)
    z = Flatten<axis=2>(c)
}""", dict(N=3), dict(N=2), weights=dict(w=(5, 3, 3, 3), b=(5,)))

# A channel shuffle of six channels between Convs, with a batch of two.
case("odd_channels_shuffle", 11, """(float[2,3,4,5] x) => (y) <int64[5] grouped = {2,2,3,4,5}, int64[4] flat = {2,6,4,5}> {
    c = Conv<kernel_shape=[1,1]>(x, w)
    joined = Concat<axis=1>(x, c)
    r = Reshape(joined, grouped)
    t = Transpose<perm=[0,2,1,3,4]>(r)
    s = Reshape(t, flat)
    y = Conv<kernel_shape=[3,3], group=6>(s, w2)
}""", weights=dict(w=(3, 3, 1, 1), w2=(12, 1, 3, 3)))

# ---- Integers

# Negative indices that arrive at run time.
case("gather_negative_indices", 13, """(float[4,N] x, int64[3] at, int64[2,2] pairs) => (y, z) {
    y = Gather<axis=-1>(x, at)
    z = GatherND(x, pairs)
}""", dict(N=5, at=[-1, 0, -5], pairs=[[-1, 2], [0, -2]]), dict(N=3, at=[2, -2, -1], pairs=[[1, -3], [-4, -1]]))

# Integer Div rounds towards zero, Mod follows the divisor's sign, and fmod the dividend's.
case("integer_division_negative", 13, """(int64[6] a, int64[6] b) => (quotient, mod, fmod) {
    quotient = Div(a, b)
    mod = Mod(a, b)
    fmod = Mod<fmod=1>(a, b)
}""", dict(a=[-7, 7, -7, 7, -6, 0], b=[2, -2, -2, 2, 3, -5]))

# Casts that cannot be dropped: float to int truncates, and any non-zero number is true.
case("cast_round_trips", 13, """(float[6] x) => (whole, flag) {
    i = Cast<to=7>(x)
    whole = Cast<to=1>(i)
    b = Cast<to=9>(x)
    flag = Cast<to=1>(b)
}""", dict(x=[-2.7, -0.4, 0, 0.4, 1.5, 3.9]))

# INT64_MAX as a Slice end that passes through Concat and Min, where cutting it to 32 bits gives -1.
case("int64_max_through_arithmetic", 13, """(float[N,T] x, int64[1] rows) => (float[?,?] y, count)
    <int64[2] starts = {0,1}> {
    ends = Concat<axis=0>(rows, far)
    y = Slice(x, starts, ends)
    count = Min(rows, far)
}""", dict(N=4, T=5, rows=[2]), dict(N=3, T=2, rows=[3]), weights=dict(far=[INT64_MAX]))

# ---- Fusions that must not fire, and nested graphs

# The inner values of a MatMul with bias and of a GELU each have a second reader.
case("fusion_second_consumer", 13, """(float[2,3,4] x) => (y, z)
    <float root2 = {1.4142135}, float one = {1}, float half = {0.5}> {
    m = MatMul(x, w)
    a = Add(m, b)
    d = Div(a, root2)
    e = Erf(d)
    p = Add(e, one)
    q = Mul(a, p)
    y = Mul(q, half)
    z = Sub(m, e)
}""", weights=dict(w=(4, 5), b=(5,)))

# Zero padding cannot become a MaxPool's own padding: over negative values the zeros win.
case("pad_then_max_pool", 13, """(float[1,3,5,5] x) => (y) <int64[8] pads = {0,0,1,1,0,0,1,1}> {
    p = Pad(x, pads)
    y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p)
}""", dict(x=uniform(-3, -1, 1, 3, 5, 5)))

# An If inside a Loop reads values from both enclosing graphs; the last run makes no iterations.
case("if_inside_loop", 16, """(float[3] x, int64 n) => (float[3] y) <bool go = {1}, int64 two = {2}> {
    outer = Tanh(x)
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[3] v) => (bool c2, float[3] next) {
        c2 = Identity(c)
        early = Less(i, two)
        next = If(early) <
            then_branch = t () => (float[3] sum) { sum = Add(v, outer) },
            else_branch = e () => (float[3] product) { product = Mul(v, w) }>
    }>
}""", dict(n=4), dict(n=1), dict(n=0), weights=dict(w=(3,)))

# A model-local function called twice, with a different attribute each time.
case("local_function_twice", 17, """(float[2,3] x) => (float[2,3] y) {
    t = local.Block<slope=0.1>(x)
    y = local.Block<slope=0.7>(t)
}
<domain: "local", opset_import: ["": 17]>
Block <slope> (x) => (y) {
    t = LeakyRelu<alpha: float = @slope>(x)
    y = Neg(t)
}""")

# ---- Optional parts left out

# Pools that give only kernel_shape: strides default to 1 and pads to 0.
case("pool_default_attributes", 13, """(float[2,3,5,6] x) => (y, z) {
    y = MaxPool<kernel_shape=[3,3]>(x)
    z = AveragePool<kernel_shape=[2,3]>(x)
}""")
