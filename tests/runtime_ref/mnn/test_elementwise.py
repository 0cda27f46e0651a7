"""Arithmetic, casts and reductions against the real runtime, on the values where it surprises."""

import numpy as np
import pytest

from onnx2mnn.schema import params as p
from onnx2mnn.schema.enums import BinaryKind as B
from onnx2mnn.schema.enums import DataType, EltwiseKind
from onnx2mnn.schema.enums import ReduceKind as R
from onnx2mnn.schema.enums import UnaryKind as U
from tests.runtime_ref.mnn.harness import Graph, check, check_fault, noise, one_op, x86_only

pytestmark = x86_only

FLOATS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, -2, 2.5, -2.5, 0.5, 0.3, 100, -100, 1e-20, 3e9, -7.3])
INTS = np.int32([0, 1, -1, 2, -7, 7, 3, 31, 32, 33, 2**24 + 1, -(2**24) - 1, 2**31 - 1, -(2**31), 46341, 100000])
INT_ONLY = {B.LOGICAL_OR, B.LOGICAL_XOR, B.BITWISE_AND, B.BITWISE_OR, B.BITWISE_XOR, B.LEFT_SHIFT, B.RIGHT_SHIFT}


@pytest.mark.parametrize("kind", sorted(set(U) - {U.ERFINV}), ids=lambda kind: kind.name)
def test_float_unary(kind):
    check("UnaryOp", p.Unary(kind=kind), np.append(FLOATS, noise(500) * 3), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [U.ABS, U.NEG, U.SQUARE, U.SIGN])
def test_int_unary(kind):
    check("UnaryOp", p.Unary(kind=kind), INTS)


@pytest.mark.parametrize("kind", sorted(set(B) - INT_ONLY - {B.DIV}), ids=lambda kind: kind.name)
def test_float_binary(kind):
    check("BinaryOp", p.Binary(kind=kind), *np.meshgrid(FLOATS, FLOATS))


@pytest.mark.parametrize("kind", sorted(set(B) - {B.DIV, B.ATAN2, B.MUL_SILU}), ids=lambda kind: kind.name)
def test_int_binary(kind):
    right = INTS[(INTS != 0) & (INTS != -1)] if kind in (B.REALDIV, B.MOD, B.FLOORMOD) else INTS
    check("BinaryOp", p.Binary(kind=kind), *np.meshgrid(INTS, right))


def test_the_known_surprises_have_their_values():
    def binary(kind, a, b):
        return check("BinaryOp", p.Binary(kind=kind), np.array([a]), np.array([b])).item()

    assert binary(B.MUL, 2**24 + 1, 1) == 2**24
    assert binary(B.MAXIMUM, 2**31 - 1, 1) == -(2**31)
    assert binary(B.EQUAL, np.nan, np.nan) == 1
    assert binary(B.EQUAL, 0.0, -0.0) == 0
    assert binary(B.LESS, -2.0, -1.0) == 0
    assert binary(B.GREATER, -1.0, -2.0) == 1
    assert (binary(B.MOD, -7, 3), binary(B.MOD, -7.0, 3.0)) == (2, -1)
    assert check("UnaryOp", p.Unary(kind=U.ROUND), np.float32([0.5, 2.5, -0.5])).tolist() == [1, 3, -1]
    assert 0 < check("UnaryOp", p.Unary(kind=U.EXP), np.float32([-np.inf]), atol=0).item() < 1e-37


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 1), (2, 3, 4, 5), (1, 2, 1, 4, 1)])
def test_binary_broadcasts_and_fuses_relu(shape, packed):
    check("BinaryOp", p.Binary(kind=B.SUB, activation=1), noise(2, 3, 4, 5), noise(*shape, seed=1), packed=packed)


def test_a_one_element_operand_cannot_set_the_layout():
    graph = Graph()
    y = graph.binary(B.ADD, graph.const(np.ones((1, 1, 1))), graph.convert(noise(1, 16, 5)))
    graph.check_fault(y, "mix NC4HW4 and NCHW")
    assert not np.allclose(graph.run_real(y)[0], noise(1, 16, 5) + 1)


@pytest.mark.parametrize(
    ("cause", "kind", "a", "b"),
    [
        ("division by zero", B.REALDIV, INTS, INTS),
        ("division by zero", B.MOD, INTS, INTS),
        ("no float32 kernel for DIV", B.DIV, FLOATS, FLOATS),
        ("nothing is promoted", B.ADD, FLOATS[:2], INTS[:2]),
        ("no uint8 kernel", B.ADD, np.uint8([1]), np.uint8([1])),
        ("invalid", B.ADD, FLOATS[:2], FLOATS[:3]),
    ],
)
def test_binary_faults(cause, kind, a, b):
    check_fault(cause, "BinaryOp", p.Binary(kind=kind), a, b)


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        ("ReLU", p.Relu()),
        ("ReLU", p.Relu(slope=0.1)),
        ("ReLU6", p.Relu6(min=-1, max=2)),
        ("ELU", p.Elu(alpha=0.5)),
        ("Selu", p.Selu(alpha=0.5, scale=2)),
        ("Threshold", p.Elu(alpha=0.5)),
        ("PReLU", p.PRelu(count=1, slope=np.float32([0.25]))),
        ("Sigmoid", None),
        ("TanH", None),
    ],
)
def test_activations(kind, table):
    check(kind, table, FLOATS)


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        ("PReLU", p.PRelu(count=5, slope=noise(5))),
        ("Scale", p.Scale(channels=5, scale=noise(5), bias=noise(5, seed=1))),
    ],
)
def test_per_channel_ops_need_packed_input(kind, table):
    check(kind, table, noise(2, 5, 3, 4), packed=True)
    check_fault("as NC4HW4", kind, table, noise(2, 5, 3, 4))


@pytest.mark.parametrize("kind", EltwiseKind)
def test_eltwise(kind):
    check("Eltwise", p.Eltwise(kind=kind), *(noise(2, 5, seed=seed) for seed in range(3)))


@pytest.mark.parametrize("target", ["FLOAT", "DOUBLE", "INT32", "INT64", "BOOL", "UINT8", "INT8"])
@pytest.mark.parametrize("x", [FLOATS, INTS, np.int8([-128, -1, 0, 127])], ids=lambda x: x.dtype.name)
def test_cast(x, target):
    check("Cast", p.Cast(target=DataType[target]), x)


def test_cast_like_and_missing_casts():
    check("CastLike", None, FLOATS, INTS)
    assert check("Cast", p.Cast(target=DataType.HALF), np.float32([0.1])).item() == np.float32(0.1)
    check_fault("no cast", "Cast", p.Cast(target=DataType.INT8), np.uint8([1]))


@pytest.mark.parametrize("shapes", [((2, 3),) * 3, ((3,), (2, 3), ()), ((2, 3), (2, 1), (3,)), ((2, 3), (), ())])
def test_select(shapes):
    condition, a, b = (noise(*shape, seed=seed) for seed, shape in enumerate(shapes))
    check("Select", None, np.int32(condition * 2), np.asarray(a), np.asarray(b))


def test_select_does_not_broadcast_its_last_input_alone():
    check_fault("read past", "Select", None, np.ones((2, 3), int), noise(2, 3), noise(3))


@pytest.mark.parametrize("axes", [None, [0], [-1], [0, 2], [1, 2]])
@pytest.mark.parametrize("kind", [R.SUM, R.MEAN, R.MAXIMUM, R.MINIMUM, R.PROD, R.ANY, R.ALL])
def test_reduction(kind, axes):
    x = noise(3, 4, 5)
    check("Reduction", p.Reduction(kind=kind, axes=axes), np.int32(x * 3))
    if kind not in (R.ANY, R.ALL):
        check("Reduction", p.Reduction(kind=kind, axes=axes, keep_dims=True), x, packed=True)


def test_reduction_corners():
    check("Reduction", p.Reduction(kind=R.MAXIMUM, axes=[2]), np.stack(np.meshgrid(FLOATS, FLOATS), -1))
    check("Reduction", p.Reduction(kind=R.PROD, axes=[0]), np.stack(np.meshgrid(INTS, INTS)))
    check("Reduction", p.Reduction(kind=R.SUM), noise(2, 3, 4), [0, -1])
    check("Reduction", p.Reduction(kind=R.PROD, axes=[1]), noise(2, 0))
    check_fault("empty axis", "Reduction", p.Reduction(kind=R.MAXIMUM, axes=[1]), noise(2, 0))
    check_fault("empty list", "Reduction", p.Reduction(axes=[]), noise(2, 3))
    check_fault("no float32 kernel", "Reduction", p.Reduction(kind=R.SUMSQ), noise(2, 3))


@pytest.mark.parametrize("kind", ["ArgMax", "ArgMin"])
def test_arg_extremes(kind):
    check(kind, p.ArgMax(top_k=1, axis=0), np.stack(np.meshgrid(FLOATS, FLOATS)))
    check(kind, p.ArgMax(top_k=1, axis=-2), np.int32(noise(3, 6, 4) * 2))
    check_fault("NC4HW4", kind, p.ArgMax(top_k=1, axis=1), noise(1, 3, 2, 2), packed=True)


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumsum(exclusive, reverse):
    for x in noise(3, 4, 5), np.int32(noise(3, 4) * 9):
        check("CumSum", p.CumSum(exclusive=exclusive, reverse=reverse), x, 1)


def test_cumprod():
    check("CumProd", p.Axis(axis=1), noise(3, 4, 2))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("packed", [False, True])
def test_softmax(axis, packed):
    check("Softmax", p.Axis(axis=axis), noise(2, 9, 3, 5) * 5, packed=packed)


def test_softmax_of_masked_rows():
    x = np.float32([[-np.inf, -np.inf], [-np.inf, 3], [np.nan, 1], [np.inf, 1]])
    assert check("Softmax", p.Axis(axis=1), x)[:2].tolist() == [[0, 0], [0, 1]]
    assert np.allclose(check("Softmax", p.Axis(axis=0), np.full((2, 20), -np.inf)), 0.5)


@pytest.mark.parametrize("kind", ["Dropout", "BatchNorm"])
def test_ops_without_a_kernel_fail_on_both(kind):
    graph, names = one_op(kind, None, noise(1, 2, 3, 3))
    graph.check_fault(names[0], "no kernel")
    assert graph.run_real(*names) is None
