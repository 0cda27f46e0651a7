"""These tables hold the parameters of ops. A default here is the format's, which is not always right for ONNX."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.schema.enums import (
    AutoPad,
    BinaryKind,
    BorderMode,
    Coordinates,
    DataType,
    DepthOrder,
    EltwiseKind,
    Layout,
    PadMode,
    PoolCount,
    PoolKind,
    ReduceKind,
    SampleMode,
    Source,
    UnaryKind,
)
from onnx2mnn.schema.net import Blob, Op, TensorInfo
from onnx2mnn.schema.net import View as View
from onnx2mnn.schema.table import Byte, ByteData, FloatData, HalfData, IntData, Ints, Longs, Table, Unused


class ArgMax(Table, tag=2):
    output_values: int = 0
    top_k: int = 0
    axis: int = 0


class Axis(Table, tag=4):
    axis: int = 0


class Binary(Table, tag=6):
    kind: BinaryKind = BinaryKind.ADD
    dtype: DataType = DataType.FLOAT
    activation: int = 0


class Cast(Table, tag=8):
    source: DataType = DataType.INVALID
    target: DataType = DataType.INVALID


class ConvGeometry(Table):
    pad_x: int = 0
    pad_y: int = 0
    kernel_x: int = 1
    kernel_y: int = 1
    stride_x: int = 1
    stride_y: int = 1
    dilate_x: int = 1
    dilate_y: int = 1
    auto_pad: AutoPad = AutoPad.EXPLICIT
    group: int = 1
    output_count: int = 0
    input_count: int = 0
    relu: bool = False
    relu6: bool = False
    pads: Ints = None
    out_pads: Ints = None
    has_output_shape: bool = False


class CodedWeights(Table):
    """Holds a convolution's weights as halves or as small integers."""

    buffer: ByteData = None
    alpha: FloatData = None
    type: int = 0
    use_int32: bool = False
    quant_scale: float = 0.0
    scale_in: float = 0.0
    scale_out: float = 0.0
    max_or_bits: int = 0
    min: int = 0
    read_type: int = 0
    has_int_scale: bool = False
    shape_int32: bool = False
    weight_size: int = 0
    index: IntData = None
    alpha_fp16: HalfData = None
    scale_storage: Byte = 0


class Int8Param(Table, tag=74):
    weight: ByteData = None
    bias: IntData = None
    scale: FloatData = None
    tensor_scale: FloatData = None
    method: Byte = 0
    bits: int = 8
    zero_point: Byte = 0
    output_zero_point: Byte = 0
    clamp_min: Byte = -128
    clamp_max: Byte = 127
    winograd: Ints = None
    output_dtype: DataType = DataType.INT8
    float_zeros: FloatData = None


class Conv(Table, tag=9):
    geometry: ConvGeometry | None = None
    weight: FloatData = None
    bias: FloatData = None
    coded: CodedWeights | None = None
    int8: Int8Param | None = None
    _sparse: Unused = None
    external: Longs = None


class Eltwise(Table, tag=14):
    kind: EltwiseKind = EltwiseKind.PROD
    coefficients: FloatData = None


class ExpandDims(Table, tag=15):
    _dtype: Unused = None
    _axis_dtype: Unused = None
    axis: int = 0


class Flatten(Table, tag=17):
    axis: int = 0
    end_axis: int = 0


class Input(Table, tag=21):
    dims: Ints = None
    dtype: DataType = DataType.FLOAT
    layout: Layout = Layout.NC4HW4


class Interp(Table, tag=22):
    width_scale: float = 0.0
    height_scale: float = 0.0
    output_width: int = 0
    output_height: int = 0
    resize_type: int = 0
    align_corners: bool = False
    half_pixel_centers: bool = False
    width_offset: float = 0.0
    height_offset: float = 0.0
    cubic_a: float = -0.75
    coordinates: Coordinates = Coordinates.NOT_SET
    depth_scale: float = 0.0
    output_depth: int = 0


class Lrn(Table, tag=23):
    region_type: int = 0
    size: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 1.0


SWAPPED_GATES = 0, 2, 1, 3
"""Reorders the gates of the weights in an LSTM's table as ONNX has them, and back."""


class Lstm(Table, tag=24):
    """Holds the weights only if the op has one input, which is then [batch, steps, 1, features], as the result is."""

    hidden_size: int = 0
    _weight_count: Unused = None
    _clipping: Unused = None
    weight: Blob | None = None
    recurrence: Blob | None = None
    bias: Blob | None = None


class MatMul(Table, tag=25):
    dtype: DataType = DataType.INVALID
    transpose_a: bool = False
    transpose_b: bool = False


class Pack(Table, tag=28):
    dtype: DataType = DataType.INVALID
    axis: int = 0


class Permute(Table, tag=29):
    dims: Ints = None


class Pool(Table, tag=31):
    pad_x: int = 0
    pad_y: int = 0
    is_global: bool = False
    kernel_x: int = 0
    kernel_y: int = 0
    stride_x: int = 0
    stride_y: int = 0
    kind: PoolKind = PoolKind.MAX
    auto_pad: AutoPad = AutoPad.EXPLICIT
    dtype: DataType = DataType.FLOAT
    ceil: bool = True
    pads: Ints = None
    count: PoolCount = PoolCount.DEFAULT


class PRelu(Table, tag=32):
    count: int = 0
    slope: FloatData = None


class Reduction(Table, tag=50):
    kind: ReduceKind = ReduceKind.SUM
    axes: Ints = None
    coefficient: float = 0.0
    keep_dims: bool = False
    dtype: DataType = DataType.FLOAT


class Relu(Table, tag=51):
    slope: float = 0.0


class Relu6(Table, tag=52):
    min: float = 0.0
    max: float = 6.0


class Reshape(Table, tag=55):
    dims: Ints = None
    layout: Layout = Layout.NCHW


class Roi(Table, tag=57):
    width: int = 0
    height: int = 0
    spatial_scale: float = 0.0
    sampling_ratio: int = -1
    aligned: bool = False
    kind: PoolKind = PoolKind.AVERAGE


class Scale(Table, tag=58):
    channels: int = 0
    scale: FloatData = None
    bias: FloatData = None
    external: Longs = None


class Selu(Table, tag=59):
    scale: float = 0.0
    alpha: float = 0.0


class Split(Table, tag=61):
    axis: int = 0
    points: Ints = None
    source: Source = Source.CAFFE


class Squeeze(Table, tag=64):
    axes: Ints = None


class StridedSlice(Table, tag=65):
    index_dtype: DataType = DataType.INVALID
    dtype: DataType = DataType.INVALID
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_mask: int = 0
    from_type: int = 0


class ConvertLayout(Table, tag=66):
    source: Layout = Layout.NCHW
    target: Layout = Layout.NCHW


class TopK(Table, tag=68):
    dtype: DataType = DataType.FLOAT
    sorted: bool = False
    largest: bool = True


class Unary(Table, tag=70):
    kind: UnaryKind = UnaryKind.ABS
    dtype: DataType = DataType.INVALID
    table_int8: ByteData = None


class Gru(Table, tag=72):
    hidden_size: int = 0
    bidirectional: bool = False
    linear_before_reset: bool = False
    keep_all_outputs: bool = False


class BatchMatMul(Table, tag=73):
    transpose_a: bool = False
    transpose_b: bool = False


class DepthSpace(Table, tag=75):
    block_size: int = 0
    order: DepthOrder = DepthOrder.DCR


class ReverseSequence(Table, tag=77):
    batch_axis: int = 0
    time_axis: int = 0


class Pool3D(Table, tag=79):
    strides: Ints = None
    kernels: Ints = None
    pads: Ints = None
    kind: PoolKind = PoolKind.MAX
    auto_pad: AutoPad = AutoPad.EXPLICIT
    is_global: bool = False


class Conv3DGeometry(Table):
    dilations: Ints = None
    strides: Ints = None
    kernels: Ints = None
    pads: Ints = None
    auto_pad: AutoPad = AutoPad.EXPLICIT
    input_count: int = 0
    output_count: int = 0
    relu: bool = False
    relu6: bool = False
    group: int = 1
    out_pads: Ints = None
    has_output_shape: bool = False


class Conv3D(Table, tag=80):
    geometry: Conv3DGeometry | None = None
    weight: FloatData = None
    bias: FloatData = None
    external: Longs = None


class Elu(Table, tag=81):
    alpha: float = 0.0


class OneHot(Table, tag=83):
    dtype: DataType = DataType.FLOAT
    axis: int = -1


class Pad(Table, tag=84):
    mode: PadMode = PadMode.CONSTANT


class Names(Table):
    names: Sequence[str] = ()


class While(Table, tag=85):
    cond_graph: str | None = None
    body_graph: str = ""
    input_aliases: Sequence[Names] = ()
    output_aliases: Sequence[str] = ()


class If(Table, tag=86):
    then_graph: str = ""
    else_graph: str = ""
    input_aliases: Sequence[Names] = ()
    output_aliases: Sequence[Names] = ()


class Random(Table, tag=87):
    seed: int = 0
    seed2: int = 0
    dtype: DataType = DataType.FLOAT
    low: float = 0.0
    high: float = 1.0


class LayerNorm(Table, tag=88):
    axes: Ints = None
    epsilon: float = 0.0
    gamma: FloatData = None
    beta: FloatData = None
    group: int = 1
    external: Longs = None
    rms: bool = False


class TensorArray(Table, tag=89):
    dynamic_size: bool = False
    identical_shapes: bool = False
    element_shape: Ints = None
    dtype: DataType = DataType.FLOAT
    axis: int = 0
    keep_dims: bool = True
    new_axis: bool = False


class GridSample(Table, tag=91):
    mode: SampleMode = SampleMode.BILINEAR
    border: BorderMode = BorderMode.ZEROS
    align_corners: bool = False


class RegionCommand(Table):
    op: Op | None = None
    steps: Ints = None
    size: Ints = None
    indexes: Ints = None
    views: Sequence[View] = ()
    fuse: int = -1
    iter_indexes: Ints = None


class RegionLoop(Table, tag=92):
    tensor_count: int = 0
    outputs: Ints = None
    inputs: Ints = None
    tensor_infos: Sequence[TensorInfo] = ()
    parallel: bool = True
    count: int = 0
    commands: Sequence[RegionCommand] = ()
    init_commands: Sequence[RegionCommand] = ()


class CumSum(Table, tag=94):
    exclusive: bool = False
    reverse: bool = False


class Attention(Table, tag=98):
    kv_cache: bool = True
    _shared_layer: Unused = None
    _layer_index: Unused = None
    _shared_layer_index: Unused = None
    _quantisation: Unused = None
    packed_output: bool = False


class Stft(Table, tag=99):
    n_fft: int = 0
    hop_length: int = 0
    one_sided: bool = True


class LinearAttention(Table, tag=100):
    kind: str = ""
    key_heads: int = 0
    heads: int = 0
    key_width: int = 0
    width: int = 0
    normalizes: bool = False


class Shape(Table, tag=101):
    has_start: bool = False
    start: int = 0
    has_end: bool = False
    end: int = 0


class Rope(Table, tag=102):
    turned: int = 0
    heads: int = 0
    key_heads: int = 0
    width: int = 0
