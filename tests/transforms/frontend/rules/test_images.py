"""Convolutions, pools, resizing and norms: the kernels that they use, and the runtime's faults that they avoid."""

import numpy as np
import pytest

from tests.support import assert_converts, assert_refused, op_counts


def image(node, shape="1,4,6,6", extra=""):
    return f"g (float[{shape}] x{extra}) => (float[{','.join('?' * len(shape.split(',')))}] y) {{ {node} }}"


@pytest.mark.parametrize(
    ("node", "weights", "kernel"),
    [
        ("Conv <pads = [1, 0, 2, 1]> (x, w)", {"w": (5, 4, 3, 3)}, "Convolution"),
        ("Conv <group = 4> (x, w)", {"w": (8, 1, 3, 3)}, "ConvolutionDepthwise"),
        ("Conv <group = 2> (x, w)", {"w": (2, 2, 3, 3)}, "ConvolutionDepthwise"),
        ("ConvTranspose <strides = [2, 2]> (x, w)", {"w": (4, 5, 3, 3)}, "Deconvolution"),
        ("ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 0]> (x, w)", {"w": (4, 5, 4, 4)}, "Convolution"),
        ("ConvTranspose <group = 4> (x, w)", {"w": (4, 1, 3, 3)}, "DeconvolutionDepthwise"),
        ("MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (x)", {}, "Pooling"),
        ("AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (x)", {}, "Pooling"),
        ("GlobalAveragePool (x)", {}, "Pooling"),
        ('Resize (x, "", s)', {"s": np.float32([1, 1, 3, 2])}, "Interp"),
        ('Resize <mode = "linear"> (x, "", s)', {"s": np.float32([1, 1, 1.7, 0.6])}, "Interp"),
        ("InstanceNormalization (x, s, t)", {"s": (4,), "t": (4,)}, "LayerNorm"),
    ],
)
def test_common_layers_run_on_one_kernel_at_any_size(node, weights, kernel):
    net = assert_converts(image(f"y = {node}", "N,4,H,W"), {"N": 1, "H": 6, "W": 7}, {"H": 9, "W": 4}, weights=weights)
    # A maximum of the model's own input is also taken of its NaN, and of its lowest values.
    assert op_counts(net)[kernel] == (3 if node.startswith("MaxPool") else 1)


def test_an_upsampling_keeps_the_bias_and_activation_that_were_folded_into_it():
    text = image("t = ConvTranspose <strides = [2, 2]> (x, w, c)\n y = Relu (t)")
    counts = op_counts(assert_converts(text, weights={"w": (4, 3, 2, 2), "c": (3,)}))
    assert not counts["ReLU"] and not counts["Deconvolution"]


def test_computed_grouped_weights_follow_a_growing_batch():
    assert_converts(image("y = Conv <group = 2> (x, w)", "N,4,5,5", ", float[6,2,3,3] w"), {"N": 1}, {"N": 2})


def test_matmul_broadcasts_batches_of_equal_count():
    assert_converts("g (float[2,1,3,4] a, float[1,2,4,5] c) => (float[2,2,3,5] y) { y = MatMul (a, c) }")


def test_a_kernel_may_change_size_between_runs():
    assert_converts(image("y = Conv (x, w)", "1,4,6,6", ", float[O,4,K,K] w"), {"O": 2, "K": 3}, {"O": 5, "K": 1})


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    node = "y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)"
    assert_converts(image(node, "1,2,H,W"), {"H": 5, "W": 4}, {"H": 2, "W": 7})


def test_max_pool_indices_never_point_into_the_padding():
    text = """g (float[1,1,4] x) => (int64[1,1,4] i) { y, i = MaxPool <kernel_shape = [3], pads = [1, 1]> (x) }"""
    assert_converts(text, {"x": [[[-np.inf, -np.inf, 1, 1]]]})


def test_nearest_repeats_each_element_whatever_the_rounding_of_the_scale():
    node = 'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, "", s)'
    for scale in 41, 300:
        assert_converts(image(node, "1,1,200"), weights={"s": np.float32([1, 1, scale])}, atol=0, rtol=0)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample_on_ties_and_far_outside(mode, padding, align):
    node = f'y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {align}> (x, at)'
    points = np.r_[np.arange(-4, 4, 0.125), (0, 0) if padding == "reflection" else (1e10, -1e10)]
    grid = np.stack([points, np.roll(points, 5)], -1)[None, None]
    why = "Its weights cancel that far out." if (padding, mode) == ("border", "linear") else ""
    assert_converts(image(node, "1,2,5,4", ", float[1,1,66,2] at"), {"at": grid}, onnxruntime_fails=why)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_gives_zeros_for_a_box_without_samples(mode):
    text = image(f'y = RoiAlign <mode = "{mode}"> (x, boxes, owners)', extra=", float[3,4] boxes")
    boxes = [[1, 1, 1, 3], [4, 4, 1, 1], [0, 1, 3, 4]]
    assert_converts(text, {"boxes": boxes}, weights={"owners": [0, 0, 0]})


@pytest.mark.parametrize(
    "activation",
    ['"Relu"', '"Tanh"', '"LeakyRelu", activation_params = [0.1]', '"Clip", activation_params = [-1.0, 2.0]',
     '"HardSigmoid", activation_params = [0.2, 0.5]'],
)  # fmt: skip
def test_fused_conv(activation):
    node = f"y = com.microsoft.FusedConv <activation = {activation}, pads = [1, 1, 1, 1]> (x, w, c, x)"
    assert_converts(image(node), weights={"w": (4, 4, 3, 3), "c": (4,)})


def test_operators_with_channels_last():
    why, node = "It has these operators only on GPUs.", "y = com.microsoft.NhwcConv (x, w)"
    assert_converts(image(node, "2,5,5,4"), weights={"w": (3, 2, 2, 4)}, onnxruntime_fails=why)
    node = "y = com.microsoft.GroupNorm <groups = 2, activation = 1> (x, s, t)"
    assert_converts(image(node, "2,5,5,4"), weights={"s": (4,), "t": (4,)}, onnxruntime_fails=why)


SMALL_IMAGE_POOLS = {
    "maximum": "y = MaxPool <kernel_shape = [5, 4], strides = [3, 2]> (x)",
    "padded": "y = AveragePool <kernel_shape = [5, 6], strides = [3, 2], pads = [0, 1, 0, 1]> (x)",
    "counted": "y = AveragePool <kernel_shape = [5, 6], strides = [3, 2], pads = [0,1,0,1], count_include_pad=1> (x)",
    "uneven": "y = AveragePool <kernel_shape = [5, 5], strides = [3, 2], pads = [0,1,0,0], count_include_pad=1> (x)",
    "dilated": "y = AveragePool <kernel_shape = [3, 4], strides = [3, 2], dilations = [2,1], count_include_pad=1> (x)",
    "dilated and padded": """y = AveragePool
        <kernel_shape = [4, 4], strides = [3, 2], dilations = [2,1], pads = [1,0,1,0], count_include_pad = 1> (x)""",
    "norm": "y = LpPool <kernel_shape = [5, 4], strides = [3, 2]> (x)",
    "rounded up": "y = MaxPool <kernel_shape = [5, 4], strides = [3, 2], ceil_mode = 1> (x)",
    "indices": "v, i = MaxPool <kernel_shape = [5, 4], strides = [3, 2]> (x) y = Cast <to = 1> (i)",
    "exact": "r = Round (x) m = AveragePool <kernel_shape = [5, 4], strides = [3, 2]> (r) y = Floor (m)",
}


@pytest.mark.parametrize("node", SMALL_IMAGE_POOLS.values(), ids=SMALL_IMAGE_POOLS)
def test_a_pool_of_an_image_that_is_smaller_than_its_window(node):
    """One that falls short by less than a stride gives a row, and a smaller one gives none."""
    sizes = (8, 6), (4, 3), (3, 6), (2, 6), (5, 2), (5, 3)
    assert_converts(image(node, "1,2,H,W"), *({"H": height, "W": width} for height, width in sizes))
    for height, width in sizes[1:4]:
        assert_converts(image(node, f"1,2,{height},{width}"))


def test_a_pool_of_a_volume_that_is_smaller_than_its_window():
    node = "y = MaxPool <kernel_shape = [3, 3, 3], strides = [3, 2, 2]> (x)"
    assert_converts(image(node, "1,2,D,H,W"), {"D": 1, "H": 5, "W": 2}, {"D": 6, "H": 2, "W": 3}, {"H": 1})


@pytest.mark.parametrize(
    ("node", "word"),
    [
        ("Conv <strides = [0, 1]> (x, w)", "strides"),
        ("Conv <group = 3> (x, w)", "groups"),
        ("Conv <dilations = [9, 9]> (x, w)", "larger than the padded input"),
        ('Conv <auto_pad = "FULL"> (x, w)', "auto_pad"),
        ("ConvTranspose <pads = [9, 9, 9, 9]> (x, w)", ""),
        ("ConvTranspose <strides = [2000000000, 2000000000], group = 2> (x, w)", "too large"),
        ("MaxPool <kernel_shape = [2]> (x)", "rank"),
        ("MaxPool <kernel_shape = [0, -1]> (x)", "kernel"),
        ("LpPool <kernel_shape = [2, 2], p = 0> (x)", "p must"),
        ("LRN <size = 0> (x)", "size"),
        ("LRN <size = 2000000000> (x)", "too large"),
        ("Resize (x)", "scales or sizes"),
        ('Resize (x, "", huge)', "out of range"),
        ('Resize <mode = "area"> (x, "", twice)', "mode"),
        ("GroupNormalization <num_groups = 0> (x, twice, twice)", "groups"),
        ("GridSample (x, w)", "must be equal"),
    ],
)
def test_invalid_nodes_are_refused(node, word):
    weights = {"w": (4, 4, 3, 3), "huge": np.float32([1, 1, np.inf, 1]), "twice": np.float32([1, 1, 2, 2])}
    assert_refused(image(f"y = {node}"), word, weights=weights)


def test_col2im_sums_integers():
    text = "g (int32[1,4,4] x) => (y) { y = Col2Im(x, image, block) }"
    assert_converts(text, weights={"image": [3, 3], "block": [2, 2]}, onnxruntime_fails="Its Col2Im takes only floats.")


@pytest.mark.parametrize("shape", ["1,1,3,3", "1,1,H,W"])
def test_a_symmetric_coordinate_that_is_all_but_whole_is_rounded_as_onnxruntime_does(shape):
    how = 'mode="nearest", coordinate_transformation_mode="half_pixel_symmetric", nearest_mode="floor"'
    text = image(f'y = Resize<{how}>(x, "", "", sizes)', shape)
    assert_converts(text, {"H": 3, "W": 3}, {"H": 6, "W": 7}, weights={"sizes": np.int64([1, 1, 2, 1])})
