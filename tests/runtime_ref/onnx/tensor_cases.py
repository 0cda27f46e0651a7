"""Generators for elementwise, reducing, indexing and reshaping operators."""

import math

import numpy as np
from onnx import TensorProto, defs, helper

from tests.runtime_ref.onnx.differential import Generators, case

GENERATORS = Generators()
generator = GENERATORS.add


def allowed(r, op, opset, shape, types="f4 f4 f4 f8 f2 i4 i8 u1 i1 ?"):
    """A tensor of a type that the operator's first input takes."""
    names = defs.get_schema(op, opset).inputs[0].types
    onnx_name = lambda code: TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(code))).lower()  # noqa: E731
    return r.tensor(shape, " ".join(code for code in types.split() if f"tensor({onnx_name(code)})" in names))


@generator
def unary(r):
    op = r.word("""Abs Neg Sign Not BitwiseNot Ceil Floor Round Reciprocal Sqrt Exp Log Erf IsNaN Sin Cos Tan
        Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Identity Size""")
    opset = r.opset(op)
    return case(op, opset, allowed(r, op, opset, r.shape(0, empty=True)))


@generator
def activation(r):
    op = r.word("""Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Softplus
        Softsign Mish Swish Gelu Shrink""")
    numbers = {name: r.maybe(r.uniform(0.1, 2)) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    x = r.tensor(r.shape(0, empty=True), "f4 f4 f2")
    return case(op, r.opset(op), x, approximate=r.pick("none", "tanh"), **numbers)


@generator
def binary(r):
    op = r.word("""Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor Equal Less LessOrEqual Greater
        GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor BitShift PRelu""")
    opset, shape = r.opset(op, 8), r.shape(0, empty=True)
    a = allowed(r, op, opset, shape)
    b = r.tensor(r.broadcastable(shape), a.dtype.str)
    b = np.where(b == 0, 1, b).astype(b.dtype) if op in ("Div", "Mod") else np.abs(b) if op == "Pow" else b
    return case(op, opset, a, b, fmod=a.dtype.kind == "f" or r.flag(), direction=r.pick("LEFT", "RIGHT"))


@generator
def select(r):
    shape = r.shape(0, empty=True)
    x = r.tensor(shape, "f4 f4 i8")
    limits = [r.maybe(r.tensor([], x.dtype.str)) for _ in range(2)]
    special = r.numpy.choice(np.float32([0, 1, np.inf, -np.inf, np.nan]), shape)
    return r.pick(
        case("Where", r.opset("Where"), r.tensor(r.broadcastable(shape), "?"), x, r.tensor(shape[-1:], x.dtype.str)),
        case("Clip", r.opset("Clip", 7 if x.dtype.kind == "f" else 12), x, *limits),
        case("IsInf", r.opset("IsInf"), special, detect_negative=r.flag(), detect_positive=r.flag()),
    )


@generator
def cast(r):
    x, like = r.tensor(r.shape(0), "f4 f8 f2 i4 i8 u1 i2 ?"), r.tensor([1], "f4 f8 f2 i4 i8 i1 i2 ?")
    to = helper.np_dtype_to_tensor_dtype(like.dtype)
    return r.pick(case("Cast", r.opset("Cast"), x, to=to), case("CastLike", r.opset("CastLike"), x, like))


@generator
def reduce(r):
    op = "Reduce" + r.choice(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"])
    x = r.tensor(r.shape(1, 3), "f4 f8" if "Log" in op or op == "ReduceProd" else "f4 f8 f2 i4 i8")
    return case(op, r.opset(op), x, r.maybe(r.axes(x.ndim, 0)), keepdims=r.flag(), noop_with_empty_axes=r.flag())


@generator
def along_an_axis(r):
    op = r.pick("ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "Flatten")
    x, opset = np.rint(r.tensor(r.shape(2), "f4 f4 f2")), r.opset(op)
    axis = r.axis(x.ndim) if opset >= 11 else r.randrange(x.ndim)
    return case(op, opset, x, axis=r.maybe(axis), keepdims=r.flag(), select_last_index=r.flag())


@generator
def running_total(r):
    op, x = r.pick("CumSum", "CumProd"), r.tensor(r.shape(empty=True), "f4 f8 i4 i8")
    return case(op, r.opset(op), x, np.int64(r.axis(x.ndim)), exclusive=r.flag(), reverse=r.flag())


@generator
def top_k(r):
    x = np.rint(r.tensor(r.shape(), "f4"))
    axis = r.axis(x.ndim)
    return case("TopK", r.opset("TopK"), x, [r.randint(0, x.shape[axis])], axis=axis, largest=r.flag(), outputs=2)


@generator
def data_dependent(r):
    x = r.integers(0, 3, *r.shape(), dtype=r.pick(np.float32, np.int64))
    axis = r.maybe(r.axis(x.ndim))
    condition = r.tensor([r.randint(1, x.size if axis is None else x.shape[axis])], "?")
    return r.pick(
        case("Unique", 11, x, axis=axis, sorted=r.flag(), outputs=4),
        case("NonZero", r.opset("NonZero"), x),
        case("Compress", r.opset("Compress"), x, condition, axis=axis),
    )


@generator
def gather(r):
    x = r.tensor(r.shape())
    axis, batch = r.axis(x.ndim), r.randrange(x.ndim)
    size, outer = x.shape[axis], [*x.shape[:batch], *r.shape(0, 2)]
    elements = r.integers(-size, size, *(r.randint(1, n) for n in x.shape))
    tuples = np.stack([r.integers(-n, n, *outer) for n in x.shape[batch : r.randint(batch + 1, x.ndim)]], -1)
    return r.pick(
        case("Gather", r.opset("Gather"), x, r.integers(-size, size, *r.shape(0, 2, empty=True)), axis=axis),
        case("GatherElements", r.opset("GatherElements"), x, elements, axis=axis),
        case("GatherND", r.opset("GatherND", 12), x, tuples, batch_dims=batch),
    )


@generator
def scatter(r):
    op = r.pick("Scatter", "ScatterElements", "ScatterND")
    x, opset = r.tensor(r.shape(), "f4 i8"), 9 if op == "Scatter" else r.opset(op)
    axis, depth, outer = r.axis(x.ndim), r.randint(1, x.ndim), r.shape(1, 2)
    if op == "ScatterND":
        indices, shape = np.stack([r.integers(-n, n, *outer) for n in x.shape[:depth]], -1), [*outer, *x.shape[depth:]]
    else:
        shape = [r.randint(1, n) for n in x.shape]
        indices = r.integers(-x.shape[axis], x.shape[axis], *shape)
    reduction = r.choice(["none", "add", "mul", "max", "min"][: 5 if opset >= 18 else 3])
    return case(op, opset, x, indices, r.tensor(shape, x.dtype.str), axis=axis, reduction=reduction)


@generator
def tensor_scatter(r):
    batch, heads, size, count = r.randint(1, 3), r.randint(1, 3), r.randint(3, 6), r.randint(1, 3)
    mode = r.pick("linear", "circular")
    starts = r.maybe(r.integers(0, size - count + 1 if mode == "linear" else 2 * size, batch))
    return case(
        "TensorScatter", 24, r.floats(batch, heads, size, 2), r.floats(batch, heads, count, 2), starts, mode=mode
    )


@generator
def slice_(r):
    x, opset = r.tensor(r.shape(empty=True)), r.opset("Slice")
    axes = [axis % x.ndim if opset < 11 else axis for axis in r.axes(x.ndim)]
    starts, ends = ([r.pick(r.randint(-6, 6), r.randint(-6, 6), 2**40, -(2**63)) for _ in axes] for _ in range(2))
    return case("Slice", opset, x, starts, ends, r.maybe(axes), r.maybe([r.pick(1, 2, -1, -2) for _ in axes]))


@generator
def pad(r):
    x, opset = r.tensor(r.sizes(r.randint(1, 4), 4, 6), "f4 f8"), r.opset("Pad")
    axes = r.maybe(r.axes(x.ndim)) if opset >= 18 else None
    mode = r.choice(["constant", "reflect", "edge", "wrap"][: 4 if opset >= 19 else 3])
    pads = r.sizes(2 * len(axes or x.shape), -1, 2)
    return case("Pad", opset, x, pads, r.maybe(r.tensor([], x.dtype.str)), axes, mode=mode)


@generator
def split(r):
    x, opset, count = r.tensor(r.sizes(r.randint(1, 3), 5, 6)), r.opset("Split"), r.randint(1, 3)
    axis = r.axis(x.ndim)
    sizes = r.maybe(np.diff([0, *sorted(r.sizes(count - 1, 0, 5)), x.shape[axis]]))
    return case("Split", opset, x, sizes, axis=axis, num_outputs=count if sizes is None else None, outputs=count)


@generator
def reshape(r):
    x = r.tensor(r.shape(empty=True))
    ones = [axis for axis in r.axes(x.ndim) if x.shape[axis] == 1]
    op, operand, attributes = r.pick(
        ("Reshape", r.pick([0, -1], [-1, 1], list(x.shape[::-1])), {"allowzero": r.flag()}),
        ("Squeeze", ones or None, {}),
        ("Unsqueeze", r.axes(x.ndim + 1)[:1], {}),
        ("Transpose", None, {"perm": r.maybe(r.sample(range(x.ndim), x.ndim))}),
        ("Expand", [r.randint(1, 3), *(r.pick(1, n) if n != 1 else 3 for n in x.shape)], {}),
        ("Tile", r.sizes(x.ndim, 0, 3), {}),
        ("Shape", None, {"start": r.randint(-5, 5), "end": r.maybe(r.randint(-5, 5))}),
        ("Concat", x, {"axis": r.axis(x.ndim)}),
        ("CenterCropPad", r.sizes(x.ndim, 1, 7), {}),
    )
    return case(op, r.opset(op), x, operand, **attributes)


@generator
def blocks(r):
    op, size = r.pick("DepthToSpace", "SpaceToDepth"), r.randint(1, 3)
    x = r.floats(r.randint(1, 2), *(n * size * size for n in r.sizes(3, 1, 2)))
    return case(op, r.opset(op), x, blocksize=size, mode=r.pick("DCR", "CRD"))


@generator
def matrices(r):
    x, k = r.tensor(r.shape(2), "f4 i8"), r.randint(-5, 5)
    return r.pick(
        case("Trilu", 14, x, r.maybe(np.int64(k)), upper=r.flag()),
        case("EyeLike", r.opset("EyeLike"), r.floats(*r.sizes(2)), k=k, dtype=r.pick(None, 7, 11)),
        case("Det", r.opset("Det"), r.floats(*r.shape(0, 2), *r.sizes(1) * 2)),
        case("BitCast", 26, r.floats(*r.shape(0)), to=r.pick(6, 12)),
    )


@generator
def reverse_sequence(r):
    x, time = r.tensor(r.shape(2)), r.flag()
    lengths = r.integers(0, x.shape[time] + 1, x.shape[1 - time])
    return case("ReverseSequence", 10, x, lengths, time_axis=time, batch_axis=1 - time)


@generator
def generated(r):
    dtype, indices = r.pick(np.int64, np.int32, np.float32), r.integers(-5, 6, *r.shape())
    value = helper.make_tensor("value", r.pick(1, 7, 9), [1], [1])
    return r.pick(
        case("Range", 11, dtype(r.uniform(-9, 9)), dtype(r.uniform(-9, 9)), dtype(r.pick(1, 2.5, -1, -3.25))),
        case(
            "OneHot", r.opset("OneHot"), indices, np.int64(r.randint(1, 4)), r.floats(2), axis=r.axis(indices.ndim + 1)
        ),
        case("ConstantOfShape", r.opset("ConstantOfShape"), r.shape(0, empty=True), value=r.maybe(value)),
    )


@generator
def product(r):
    batch, (m, k, n), code = r.shape(0, 2), r.sizes(3), r.pick("f4", "f4", "f8", "f2", "i4", "i8")
    a, b = r.tensor(r.pick([*batch, m, k], [k]), code), r.tensor(r.pick([*r.broadcastable(batch), k, n], [k]), code)
    return case("MatMul", r.opset("MatMul"), a, b)


@generator
def gemm(r):
    (m, k, n), flip_a, flip_b = r.sizes(3), r.flag(), r.flag()
    a, b = r.floats(*[m, k][:: 1 - 2 * flip_a]), r.floats(*[k, n][:: 1 - 2 * flip_b])
    c, numbers = r.floats(*r.broadcastable([m, n])), {"alpha": r.maybe(0.5), "beta": r.pick(None, 0.0, 2.0)}
    return case("Gemm", r.opset("Gemm"), a, b, r.pick(c, c, None), transA=flip_a, transB=flip_b, **numbers)


@generator
def einsum(r):
    equation = r.pick(
        "ij,jk", "bij, bjk->bik", "...ij,...jk->...ik", "ii->i", "ij->", "ij,jk,kl->li", "i,j", "...ii->...i", "kJ"
    )
    sizes, batch = {letter: r.sizes(1) for letter in "bijklJ"}, r.shape(0, 2)
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")
    operands = [r.floats(*(n for letter in term for n in sizes.get(letter, batch))) for term in terms]
    return case("Einsum", 12, *operands, equation=equation)


@generator
def loss(r):
    op, (batch, classes), rest = (
        r.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
        r.sizes(2, 2),
        r.shape(0, 2),
    )
    inputs = r.floats(batch, classes, *rest), r.integers(0, classes, batch, *rest), r.maybe(r.between(0.5, 2, classes))
    return case(op, r.opset(op), *inputs, reduction=r.pick("none", "sum", "mean"), ignore_index=r.maybe(1))


@generator
def fourier(r):
    opset, inverse, parts = r.opset("DFT"), r.flag(), r.randint(1, 2)
    x = r.floats(*r.sizes(r.randint(2, 3), 2, 8), parts)
    length, axis = r.maybe(np.int64(r.randint(2, 10))), r.maybe(np.int64(r.randrange(x.ndim - 1)))
    onesided = r.flag() * (parts == 1 + inverse)
    if onesided and inverse and length is not None:
        bins = x.shape[axis if axis is not None else 1 if opset < 20 else -2]
        length = np.int64(2 * bins - r.randint(1, 2))  # ONNX Runtime is wrong on any other
    return case("DFT", opset, x, length, axis, inverse=inverse, onesided=onesided)


@generator
def short_time_fourier(r):
    size = r.randint(2, 9)
    x, step = r.floats(r.randint(1, 2), r.randint(9, 30), 1), np.int64(r.randint(1, 5))
    return case("STFT", 17, x, step, r.maybe(r.floats(size)), np.int64(size), onesided=r.flag())


@generator
def filters(r):
    window = r.pick("HannWindow", "HammingWindow", "BlackmanWindow")
    mel = (
        *np.int64([r.randint(2, 20), 2 ** r.randint(4, 8), 16000]),
        *np.float32([r.uniform(0, 300), r.uniform(3e3, 7e3)]),
    )
    return r.pick(case(window, 17, np.int64(r.randint(2, 30)), periodic=r.flag()), case("MelWeightMatrix", 17, *mel))


@generator
def text(r):
    shape = r.shape(1, 1)
    words = np.array(r.choices(["a b", "Cat", "the", "x-y-z", "12"], k=math.prod(shape)), object)
    tokens = r.integers(0, 4, *r.shape(0, 1), 8, dtype=np.int32)
    grams = {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3], "pool_int64s": [1, 2, 0, 1, 2, 3]}
    grams |= {"min_gram_length": r.randint(1, 2), "max_gram_length": 2, "max_skip_count": r.randint(0, 2)}
    grams["weights"] = r.maybe(r.floats(4).tolist())
    return r.pick(
        case("StringConcat", 20, words, words[::-1]),
        case("StringSplit", 20, words, delimiter=r.maybe("-"), maxsplit=r.maybe(1), outputs=2),
        case("RegexFullMatch", 20, words, pattern="[a-z ]+"),
        case("TfIdfVectorizer", 9, tokens, mode=r.pick("TF", "IDF", "TFIDF"), **grams),
    )


@generator
def classical(r):
    x = r.floats(*r.sizes(2))
    scale, offset = (r.floats(x.shape[1]).tolist() for _ in range(2))
    return r.pick(
        case("ai.onnx.ml::ArrayFeatureExtractor", 1, x, r.integers(0, x.shape[1], *r.sizes(1))),
        case("ai.onnx.ml::Binarizer", 1, x, threshold=r.maybe(0.5)),
        case("ai.onnx.ml::Scaler", 1, x, scale=scale, offset=offset),
    )
