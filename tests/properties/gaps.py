"""Kinds of valid model that ONNX Runtime cannot judge. `test_gaps.py` shows that each is still real."""

import numpy as np

from tests.harness.child import DIED
from tests.support import DIFFERS, Gap


def _gap(why, sign, inputs, node, opset=22, **weights):
    outputs = "y, scores" if "scores" in node else "y"
    return Gap(why, sign, {"text": f"g ({inputs}) => ({outputs}) {{ {node} }}", "opset": opset, "weights": weights})


OPSET_29 = _gap("It reads no opset after 28.", "is till opset 28", "float[1] x", "y = Neg (x)", 29)
NO_KERNEL = _gap(
    "It has kernels for only some of an operator's types and opsets.",
    "Could not find an implementation",
    "int8[2] x",
    "y = NonZero (x)",
)
BOOLEAN_SCATTER = _gap(
    "Its scatters take no maximum or minimum of booleans.",
    "bool data type is not supported",
    "bool[2] x, bool[1] u",
    'y = ScatterElements <reduction = "max"> (x, i, u)',
    i=[0],
)
EMPTY_EINSUM = _gap(
    "Its Einsum crashes on empty operands.",
    DIED,
    "float[0,2] a, float[2,0,4] b, float[0] c, float[1,1,1] d",
    'y = Einsum <equation = "...d,d...E,...,...bd -> E...b"> (a, b, c, d)',
)
CAPITALS_IN_EINSUM = _gap(
    "Its Einsum cannot work out an implicit output that has a capital letter.",
    "only subscript labels allowed",
    "float[2,3] x",
    'y = Einsum <equation = "bE"> (x)',
)
LONG_TRANSFORMS = _gap(
    "Its long Fourier transforms lose more than our tolerance.", DIFFERS, "float[1,48000,1] x", "y = DFT (x)"
)
RESIZED_ONE_SIDED_INVERSE = _gap(
    "Its one-sided inverse DFT gives other values where the spectrum is cut or padded.",
    DIFFERS,
    "float[1,547,2] x",
    "y = DFT <inverse = 1, onesided = 1> (x, n)",
    n=1630,
)
BROADCAST_MASKS = _gap(
    "Its Attention takes no mask that is broadcast or padded in its last two axes.",
    "attn_mask",
    "float[1,1,2,4] q, float[2] mask",
    "y = Attention (q, q, q, mask)",
    24,
)
EMPTY_ATTENTION = _gap(
    "Its Attention takes no empty operand.",
    "must be greater than 0|cannot be reshaped",
    "float[1,1,0,4] q, float[1,1,2,4] k",
    "y = Attention (q, k, k)",
    24,
)
MASKED_SCORES = _gap(
    "Its Attention reports a masked score as the lowest finite number, not as -inf.",
    f"{DIFFERS}.*inf location mismatch",
    "float[1,1,2,4] q",
    'y, "", "", scores = Attention <is_causal = 1, qk_matmul_output_mode = 2> (q, q, q)',
    24,
)
ONE_CAUSAL_QUERY = _gap(
    "Its causal Attention with a cache lets a single query see all the new keys.",
    DIFFERS,
    "float[1,1,1,4] q, float[1,1,3,4] k",
    'y, keys, values = Attention <is_causal = 1> (q, k, k, "", k, k)',
    24,
)
EMPTY_SCAN = _gap(
    "Its Scan fails or crashes on a sequence of no steps.",
    f"Invalid dim0_offset|{DIED}",
    "float[0,2] x",
    "y = Scan <num_scan_inputs = 1, body = b (float[2] e) => (float[2] r) { r = Neg (e) }> (x)",
)
UNTYPED_MAP = _gap(
    "It cannot expand a SequenceMap whose body does not declare its result's type.",
    "Invalid tensor data type 0",
    "float[2] x",
    """s = SequenceConstruct (x) t = SequenceMap <body = b (float[2] e) => (r) { r = Neg (e) }> (s)
    y = SequenceLength (t)""",
)
EMPTY_GROUP_NORMALIZATION = _gap(
    "Its GroupNormalization cannot reshape an empty batch.",
    "cannot be reshaped",
    "float[0,2,3] x, float[2] s",
    "y = GroupNormalization <num_groups = 2> (x, s, s)",
)
OTHER_LRN = _gap(
    "Its LRN takes only images, and only odd sizes.", "LRN.*was false", "float[1,2,2] x", "y = LRN <size = 1> (x)"
)
ZERO_POINTS_BY_FILTER = _gap(
    "Its ConvInteger takes only one zero point for all filters.",
    "Non per-tensor quantization",
    "uint8[1,1,2,2] x, uint8[2,1,1,1] w, uint8[2] z",
    'y = ConvInteger (x, w, "", z)',
)
SATURATED_PRODUCTS = Gap(
    "On a CPU without VNNI, its products of 8-bit integers saturate at 16 bits. No example shows that on every CPU.",
    DIFFERS,
    None,
)
FLUSHED_PROBABILITIES = Gap(
    "Its Softmax for AVX2 gives 0 for a denormal probability. No example shows that on every CPU.", DIFFERS, None
)
EMPTY_RECURRENCE = _gap(
    "Its recurrent operators crash on an empty batch, and give other states after no steps.",
    f"{DIED}|{DIFFERS}",
    "float[2,0,1] x, float[1,4,1] w",
    "y = LSTM <hidden_size = 1> (x, w, w)",
)
BATCH_FIRST = _gap(
    "Its recurrent operators do not take layout 1.",
    "layout",
    "float[1,2,1] x, float[1,1,1] w",
    "y = RNN <hidden_size = 1, layout = 1> (x, w, w)",
)
OTHER_RESIZED_AXES = _gap(
    "Its Resize interpolates along only some axes.",
    "in the Resize operator",
    "float[3,3,5,5] x",
    'y = Resize <mode = "cubic"> (x, "", "", sizes)',
    sizes=[4, 3, 5, 5],
)
RESIZE_TO_THE_SAME_SIZE = _gap(
    "Its Resize copies whatever keeps its size, even if the scale or the region moves the samples.",
    DIFFERS,
    "float[4,4] x",
    'y = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize"> (x, roi, "", sizes)',
    roi=np.float32([0, 0.25, 1, 0.75]),
    sizes=[4, 4],
)
LINEAR_EXCLUDING_OUTSIDE = _gap(
    "Its linear Resize takes exclude_outside only with antialias.",
    "exclude_outside can be set",
    "float[1,1,2,2] x",
    'y = Resize <mode = "linear", exclude_outside = 1> (x, "", "", sizes)',
    sizes=[1, 1, 4, 4],
)
EMPTY_SCALES = _gap(
    "It takes Resize's empty scales for absent ones only if they are a constant.",
    "but not both of them",
    "float[2] x, float[0] scales",
    'y = Resize (x, "", scales, sizes)',
    13,
    sizes=[4],
)
OTHER_GRIDS = _gap(
    "Its GridSample takes only images and volumes, and is cubic only on images.",
    "Only 4-D or 5-D|Cubic mode in 4-D",
    "float[1,1,2] x, float[1,1,1] grid",
    "y = GridSample (x, grid)",
)
SAME_PADDING = _gap(
    "It leaves the dilation out of SAME padding, or refuses it, and lets that padding be negative.",
    f"Dilation not supported|padding|{DIFFERS}",
    "float[1,1,5] x, float[1,1,2] w",
    'y = Conv <auto_pad = "SAME_UPPER", dilations = [2]> (x, w)',
)
TRANSPOSED_OUTPUT_SHAPE = _gap(
    "Its ConvTranspose takes an output_shape only if the padding that follows from it is small.",
    "Expected input size",
    "float[1,1,2] x, float[1,1,1] w",
    "y = ConvTranspose <output_shape = [4]> (x, w)",
)
OTHER_COL2IM_RANKS = _gap(
    "Its Col2Im misplaces dilated blocks unless they have two axes.",
    DIFFERS,
    "float[1,16,24] x",
    "y = Col2Im <dilations = [1, 1, 1, 3]> (x, image, block)",
    image=[4, 5, 3, 4],
    block=[2, 2, 2, 2],
)
OTHER_DEFORM_RANKS = _gap(
    "Its DeformConv takes only images.", "must be 4D", "float[1,1,1] x", "y = DeformConv (x, x, x)"
)
POOLS_OF_FOUR_AXES = _gap(
    "It pools over at most three axes.",
    "Unsupported (pooling size|kernel dimension)",
    "float[1,1,2,2,2,2] x",
    "y = GlobalMaxPool (x)",
)
DILATED_AVERAGE = _gap(
    "Its dilated AveragePool with ceil_mode counts the padding otherwise than the standard's tests do.",
    DIFFERS,
    "float[1,1,6,6,4] x",
    """y = AveragePool <ceil_mode = 1, count_include_pad = 1, dilations = [2, 2, 2], kernel_shape = [2, 2, 2],
        strides = [1, 2, 2]> (x)""",
)
