"""Lists the numbers that the .mnn format gives to ops, types and modes."""

from __future__ import annotations

from enum import IntEnum


class ByteEnum(IntEnum):
    """Marks an enumeration that takes one byte in a table. All others take four."""


_OP_RUNS = {
    0: """AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat Const
        Convolution ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution DeconvolutionDepthwise Dequantize
        DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten Im2Col Gather GatherV2 Im2Seq
        InnerProduct Input Interp Log LRN LSTM MatMul MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding
        Permute Pooling Power PReLU""",
    65: "Range Rank ReduceJoin Reduction ReLU ReLU6",
    73: """Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid Size Slice SliceTf Softmax SpaceToBatchND
        SpatialProduct Col2Im Segment Squeeze StridedSlice CastLike StringSplit StringToNumber TanH TfQuantizedConv2D
        Threshold Tile TopKV2 Transpose UnaryOp Unpack Where Moments RNNSequenceGRU BatchMatMul Unsqueeze
        CosineSimilarity DepthToSpace SpaceToDepth ReverseSequence Pooling3D Convolution3D MatrixBandPart GatherND
        DetectionPostProcess UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D Interp3D""",
    128: """Raster ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead
        TensorArrayWrite TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat LSTMBlockCell Reverse
        ROIAlign RandomNormal TensorArrayInsert TensorArrayErase EyeLike CumSum Det CumProd ScatterElements
        GatherElements Svd Histogram DynamicQuant Stft""",
    256: "Plugin Select ZerosLike",
    262: "Identity",
    266: "TrainableParam BatchNorm ConvTranspose3D",
    299: "Attention",
    304: "GroupNorm LinearAttention RoPE",
    512: "Extra ConvInt8 Int8ToFloat DepthwiseConvInt8",
    517: "FloatToInt8 EltwiseInt8",
    600: "While If",
    603: "LayerNorm GridSample",
}
"""The names of ops that have consecutive numbers, by the first of those numbers."""
OP_NAMES = {start + i: name for start, names in _OP_RUNS.items() for i, name in enumerate(names.split())}
OP_CODES = {name: code for code, name in OP_NAMES.items()}


class DataType(IntEnum):
    INVALID, FLOAT, DOUBLE, INT32, UINT8, INT16, INT8, STRING = range(8)
    INT64, BOOL = 9, 10
    BFLOAT16, UINT16, HALF = 14, 17, 19


class Layout(ByteEnum):
    NCHW, NHWC, NC4HW4, NHWC4, UNKNOWN = range(5)


class Source(ByteEnum):
    CAFFE, TENSORFLOW, TFLITE, ONNX, TORCH = range(5)


class Usage(ByteEnum):
    INFERENCE, TRAIN, INFERENCE_STATIC = range(3)


class BinaryKind(IntEnum):
    ADD, SUB, MUL, DIV = range(4)
    POW, REALDIV, MINIMUM, MAXIMUM, GREATER, GREATER_EQUAL, LESS, FLOORDIV = range(6, 14)
    SQUARED_DIFFERENCE, EQUAL, LESS_EQUAL, FLOORMOD = range(14, 18)
    MOD, ATAN2, LOGICAL_OR, NOT_EQUAL, BITWISE_AND, BITWISE_OR, BITWISE_XOR, LOGICAL_XOR = range(19, 27)
    LEFT_SHIFT, RIGHT_SHIFT, MUL_SILU = range(27, 30)


class UnaryKind(IntEnum):
    ABS, NEG, FLOOR, CEIL, SQUARE, SQRT, RSQRT, EXP, LOG, SIN, COS, TAN, ASIN, ACOS, ATAN = range(15)
    RECIPROCAL, LOG1P, BNLL, ACOSH, SINH, ASINH, ATANH, SIGN, ROUND, COSH, ERF, ERFC, ERFINV = range(15, 28)
    EXPM1, SIGMOID, TANH, HARDSWISH, GELU, GELU_STANDARD, SILU = range(28, 35)


class ReduceKind(ByteEnum):
    SUM, ASUM, SUMSQ, MEAN, MAXIMUM, MINIMUM, PROD, ANY, ALL = range(9)


class EltwiseKind(ByteEnum):
    PROD, SUM, MAXIMUM, SUB = range(4)


class AutoPad(ByteEnum):
    """Says how a convolution or a pool finds its padding."""

    EXPLICIT, VALID, SAME = range(3)


class PoolKind(ByteEnum):
    MAX, AVERAGE = range(2)


class PoolCount(ByteEnum):
    DEFAULT, INCLUDE_PADDING, EXCLUDE_PADDING = range(3)


class PadMode(ByteEnum):
    CONSTANT, REFLECT, SYMMETRIC, EDGE = range(4)


class Coordinates(ByteEnum):
    """Says how Interp maps an output position to an input position."""

    NOT_SET, ALIGN_CORNERS, HALF_PIXEL, PYTORCH_HALF_PIXEL, ASYMMETRIC, TF_HALF_PIXEL, TF_CROP_AND_RESIZE = range(7)


class SampleMode(ByteEnum):
    BILINEAR, NEAREST = range(2)


class BorderMode(ByteEnum):
    ZEROS, CLAMP, REFLECTION, CUBE = range(4)


class DepthOrder(ByteEnum):
    DCR, CRD = range(2)


def member_name(member: int) -> str:
    """Return the name of an enumeration's member, or the number as text: a file may hold any number in its place."""
    return str(getattr(member, "name", member))
