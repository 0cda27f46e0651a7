"""Field cases of single layers: convolutions, pooling, indexing, detection heads and attention."""

import numpy as np

from tests.cases.field_spec import INT64_MAX, batch_norm, case, integers, uniform

# fmt: off
# ---- Convolutions

# BatchNormalization folded into a grouped ConvTranspose scales the wrong weight axis.
case("deconv_grouped_batchnorm", 11, """(float[2,6,4,5] x) => (y) {
    d = ConvTranspose<group=2, kernel_shape=[1,5], strides=[1,2], pads=[0,2,0,2]>(x, w, b)
    y = BatchNormalization(d, gamma, beta, mean, var)
}""", weights=dict(w=(6, 5, 1, 5), b=(10,), **batch_norm(10)))

# A vocoder block: 1-D ConvTranspose, reflect padding on the last axis, dilated 1-D Conv.
case("deconv1d_reflect_pad", 13, """(float[1,5,T] x) => (y) <int64[6] pads = {0,0,3,0,0,3}> {
    d = ConvTranspose<kernel_shape=[8], strides=[4], pads=[2,2]>(x, up)
    a = LeakyRelu<alpha=0.2>(d)
    p = Pad<mode="reflect">(a, pads)
    y = Conv<kernel_shape=[3], dilations=[3]>(p, w)
}""", dict(T=6), dict(T=1), weights=dict(up=(5, 3, 8), w=(2, 3, 3)))

# Padding that differs between the two sides, given as pads and as SAME_LOWER.
case("conv_asymmetric_pads", 11, """(float[1,3,H,W] x) => (y, z) {
    y = Conv<kernel_shape=[3,3], strides=[2,2], pads=[0,2,1,0]>(x, w)
    z = Conv<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_LOWER">(x, w2)
}""", dict(H=8, W=6), dict(H=7, W=10), weights=dict(w=(5, 3, 3, 3), w2=(2, 3, 3, 3)))

# Conv weights computed at run time, for a dense and for a depthwise Conv.
case("conv_runtime_weights", 13, """(float[1,6,9,9] x, float[1,6,1,1] style, float[1,6,3,3] patch) => (y, z) {
    modulated = Mul(w, style)
    y = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, modulated)
    kernel = Transpose<perm=[1,0,2,3]>(patch)
    z = Conv<kernel_shape=[3,3], group=6>(x, kernel)
}""", {}, {}, weights=dict(w=(5, 6, 3, 3)))

# Two Convs share their weights; folding a BatchNormalization into one must not change the other.
case("conv_shared_weights", 12, """(float[1,3,6,6] a, float[1,3,4,5] b) => (y, z) {
    c = Conv<kernel_shape=[3,3]>(a, w, bias)
    y = BatchNormalization(c, gamma, beta, mean, var)
    z = Conv<kernel_shape=[3,3]>(b, w, bias)
}""", weights=dict(w=(5, 3, 3, 3), bias=(5,), **batch_norm(5)))

# ---- Pooling, padding and resizing

# Opset 11 Pad takes all begins, then all ends; here it stands in for count_include_pad.
case("pad_then_average_pool", 11, """(float[1,3,8,10] x) => (y) {
    pads = Constant<value = int64[8] {0,0,1,1,0,0,1,1}>()
    p = Pad<mode="constant">(x, pads)
    y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,0,0]>(p)
}""")

# ceil_mode adds a partial window, whose average counts only real elements.
case("pool_ceil_mode", 19, """(float[1,3,H,W] x) => (y, z) {
    y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)
    z = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=0>(x)
}""", dict(H=7, W=6), dict(H=4, W=9))

# Negative pads crop; mixed with positive ones they shift.
case("pad_negative", 13, """(float[2,3,T] x) => (y) <int64[6] pads = {0,1,-2,0,-1,2}, float fill = {1.5}> {
    y = Pad(x, pads, fill)
}""", dict(T=6), dict(T=3))

# Padding the channel axis between two Convs, where channels are stored in packs of four.
case("pad_channels", 11, """(float[2,3,4,4] x) => (y) <int64[8] pads = {0,1,0,0,0,3,0,0}> {
    c = Conv<kernel_shape=[1,1]>(x, w)
    p = Pad(c, pads)
    y = Conv<kernel_shape=[3,3]>(p, w2)
}""", weights=dict(w=(5, 3, 1, 1), w2=(2, 9, 3, 3)))

# Resize to another tensor's run-time size must not be frozen into a scale factor.
case("resize_to_input_shape", 13, """(float[1,3,H,W] x) => (float[1,3,H,W] y) {
    small = Conv<kernel_shape=[1,1], strides=[2,2]>(x, w)
    sizes = Shape(x)
    y = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(small, "", "", sizes)
}""", dict(H=8, W=8), dict(H=7, W=11), weights=dict(w=(3, 3, 1, 1)))

# Bicubic Resize, with and without aligned corners.
case("resize_cubic", 13, """(float[1,2,5,6] x) => (y, z) <int64[4] sizes = {1,2,9,14}> {
    y = Resize<mode="cubic", coordinate_transformation_mode="half_pixel">(x, "", "", sizes)
    z = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, "", "", sizes)
}""")

# GridSample on a map that is not square, with points outside it.
case("grid_sample_outside", 16, """(float[2,3,4,7] x, float[2,5,3,2] grid) => (y, z) {
    y = GridSample<mode="bilinear", padding_mode="zeros", align_corners=0>(x, grid)
    z = GridSample<mode="bilinear", padding_mode="border", align_corners=1>(x, grid)
}""", dict(grid=uniform(-1.4, 1.4, 2, 5, 3, 2)))

# ---- Shapes and indexing

# A pixel shuffle spelled as a 6-D Reshape and Transpose, from run-time sizes.
case("pixel_shuffle_dynamic", 13, """(float[1,1,H,W] x) => (float[1,3,?,?] y)
    <int64[4] head = {1,3,2,2}, int64[2] head2 = {1,3}, int64[2] spatial = {2,3}, int64 two = {2}> {
    c = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, w)
    s = Shape(c)
    hw = Gather(s, spatial)
    six = Concat<axis=0>(head, hw)
    r = Reshape(c, six)
    t = Transpose<perm=[0,1,4,2,5,3]>(r)
    doubled = Mul(hw, two)
    four = Concat<axis=0>(head2, doubled)
    y = Reshape(t, four)
}""", dict(H=4, W=4), dict(H=3, W=6), weights=dict(w=(12, 1, 3, 3)))

# A classifier head that is right only for the first image of a batch.
case("classifier_head_batch", 13, """(float[N,3,6,6] x) => (y) {
    c = Conv<kernel_shape=[3,3]>(x, w)
    p = GlobalAveragePool(c)
    f = Flatten(p)
    y = Gemm<transB=1>(f, fc, b)
}""", dict(N=1), dict(N=5), weights=dict(w=(6, 3, 3, 3), fc=(7, 6), b=(7,)))

# Split on the channel axis between Convs, into parts that are not multiples of four.
case("split_channels_between_convs", 13, """(float[2,3,4,6] x) => (y) <int64[2] parts = {3,7}> {
    c = Conv<kernel_shape=[1,1]>(x, w)
    a, b = Split<axis=1>(c, parts)
    d = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(b, w2)
    s = Sigmoid(d)
    m = Mul(d, s)
    y = Concat<axis=1>(a, b, m)
}""", weights=dict(w=(10, 3, 1, 1), w2=(5, 7, 3, 3)))

# Slices with step 2 on two axes, up to INT64_MAX, joined on the channel axis.
case("slice_step_focus", 11, f"""(float[1,3,H,W] x) => (y) <int64[2] even = {{0,0}}, int64[2] odd = {{1,1}},
    int64[2] ends = {{{INT64_MAX},{INT64_MAX}}}, int64[2] axes = {{2,3}}, int64[2] steps = {{2,2}}> {{
    a = Slice(x, even, ends, axes, steps)
    b = Slice(x, odd, ends, axes, steps)
    c = Concat<axis=1>(a, b)
    y = Conv<kernel_shape=[1,1]>(c, w)
}}""", dict(H=4, W=6), dict(H=8, W=2), weights=dict(w=(4, 6, 1, 1)))

# A flip is a Slice with a negative step whose end lies far below the int32 range.
case("slice_flip", 13, """(float[2,T,3] x) => (y, z)
    <int64[1] last = {-1}, int64[1] axes = {1}, int64[1] back2 = {-2}> {
    y = Slice(x, last, ends, axes, last)
    z = Slice(x, last, ends, axes, back2)
}""", dict(T=5), dict(T=2), weights=dict(ends=[-INT64_MAX]))

# ScatterElements on run-time sizes, adding where indices repeat.
case("scatter_elements_add", 16, """(float[N,5] x, int64[N,K] at, float[N,K] update) => (y) {
    y = ScatterElements<axis=1, reduction="add">(x, at, update)
}""", dict(N=2, K=7, at=integers(0, 5, 2, 7)), dict(N=4, K=3, at=integers(0, 5, 4, 3)))

# Assignment to a slice is exported as ScatterND; the rest of the tensor, and the original, must survive.
case("scatter_nd_slice_assign", 13, """(float[1,2,3,3] x) => (y, z)
    <int64[1,2,2] at = {0,1,0,3}, int64[2] channels = {1,3}> {
    c = Conv<kernel_shape=[1,1]>(x, w)
    part = Gather<axis=1>(c, channels)
    update = Sigmoid(part)
    y = ScatterND(c, at, update)
    z = Sub(y, c)
}""", weights=dict(w=(5, 2, 1, 1)))

# ---- Detection heads and sizes that depend on the data

# An end-to-end detector's tail: TopK over flattened scores, then Mod, Div and GatherElements on its indices.
case("topk_detection_head", 17, """(float[2,20,4] boxes, float[2,20,3] scores) => (picked, best, label)
    <int64[1] k = {6}, int64 classes = {3}, int64[1] last = {-1}, int64[3] repeats = {1,1,4}> {
    flat = Flatten(scores)
    best, index = TopK<axis=-1>(flat, k)
    label = Mod(index, classes)
    row = Div(index, classes)
    column = Unsqueeze(row, last)
    at = Tile(column, repeats)
    picked = GatherElements<axis=1>(boxes, at)
}""")

# NonMaxSuppression keeps a number of boxes that changes with the data, not with the input's shape.
case("nms_count_depends_on_data", 13, """(float[1,10,2] corner, float[1,1,10] scores) => (float[1,?,4] y)
    <int64[1] most = {8}, float[1] iou = {0.3}, float[1] floor = {0.2}, float side = {2}, int64 two = {2}> {
    far = Add(corner, side)
    boxes = Concat<axis=2>(corner, far)
    kept = NonMaxSuppression(boxes, scores, most, iou, floor)
    index = Gather<axis=1>(kept, two)
    y = Gather<axis=1>(boxes, index)
}""", dict(corner=uniform(0, 9, 1, 10, 2), scores=uniform(0, 1, 1, 1, 10)),
    dict(corner=uniform(0, 1, 1, 10, 2), scores=uniform(0, 1, 1, 1, 10)))

# A threshold that nothing passes leaves empty outputs, between runs that find something.
case("nonzero_no_matches", 17, """(float[N,4] x) => (at, y) <float floor = {0.5}> {
    hit = Greater(x, floor)
    found = NonZero(hit)
    at = Transpose(found)
    y = GatherND(x, at)
}""", dict(N=5), dict(x=uniform(-1, 0, 5, 4)), dict(N=3))

# ---- Normalisation and attention

# A spelled-out LayerNorm over the channel axis must not be fused as one over the last axis.
case("layernorm_over_channels", 17, """(float[2,6,3,6] x) => (y) <float two = {2}, float eps = {1e-6}> {
    m = ReduceMean<axes=[1]>(x)
    d = Sub(x, m)
    p = Pow(d, two)
    v = ReduceMean<axes=[1]>(p)
    e = Add(v, eps)
    s = Sqrt(e)
    n = Div(d, s)
    g = Mul(gamma, n)
    y = Add(g, beta)
}""", weights=dict(gamma=(6, 1, 1), beta=(6, 1, 1)))

# GroupNorm as exporters write it: Reshape, InstanceNormalization, Reshape back, scale and shift.
case("groupnorm_as_instancenorm", 17, """(float[N,6,H,5] x) => (float[N,6,H,5] y)
    <int64[3] grouped = {0,2,-1}, float[2] ones = {1,1}, float[2] zeros = {0,0}> {
    r = Reshape(x, grouped)
    n = InstanceNormalization(r, ones, zeros)
    s = Shape(x)
    back = Reshape(n, s)
    g = Mul(back, gamma)
    y = Add(g, beta)
}""", dict(N=1, H=4), dict(N=3, H=2), weights=dict(gamma=(6, 1, 1), beta=(6, 1, 1)))

# Subtracting a maximum before Softmax is redundant only when both use the same axis.
case("softmax_after_max_subtract", 13, """(float[2,4,5] x) => (y, z) {
    top = ReduceMax<axes=[1]>(x)
    d = Sub(x, top)
    y = Softmax<axis=2>(d)
    z = Softmax<axis=1>(d)
}""")

# Attention whose fully masked rows become NaN, which IsNaN and Where turn into zeros.
case("attention_nan_guard", 18, """(float[2,3,4] scores, bool[3,4] keep) => (y) <float zero = {0}> {
    masked = Where(keep, scores, minus_inf)
    p = Softmax<axis=-1>(masked)
    bad = IsNaN(p)
    y = Where(bad, zero, p)
}""", dict(keep=[[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]]), weights=dict(minus_inf=np.float32("-inf")))

# Einsum with three operands, as in linear attention.
case("einsum_three_operands", 13, """(float[N,L,2,3] q, float[N,2,3,4] kv, float[N,L,2] z) => (float[N,L,2,4] y) {
    y = Einsum<equation="bthi,bhij,bth->bthj">(q, kv, z)
}""", dict(N=1, L=5), dict(N=2, L=3))
