"""Tables survive writing and reading, and lazy arrays give NumPy's values through any window."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2mnn.errors import BadFileError
from onnx2mnn.schema import lazy, metadata, params
from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.net import Attribute, Blob, Extra, ExtraInfo, Net, Op
from onnx2mnn.schema.reader import from_bytes
from onnx2mnn.schema.writer import Encoded, to_bytes


def test_tables_round_trip():
    weights = np.arange(1000, dtype=np.float32)
    pool = params.Pool(kernel_x=3, ceil=False, pads=[], is_global=True)
    ops = [Op(type="Const", main=Blob(dims=[1000], float32s=weights), outputs=[0]), Op(type="Pooling", main=pool)]
    net = from_bytes(Net, to_bytes(Net(ops=ops, tensors=["a", "字"])))
    assert net.tensors == ["a", "字"] and [op.type for op in net.ops] == ["Const", "Pooling"]
    np.testing.assert_array_equal(net.ops[0].main.float32s, weights)
    assert vars(net.ops[1].main) == vars(pool)
    assert net.ops[1].default_layout == Layout.NHWC and net.ops[1].inputs is None


def test_the_size_is_known_without_reading_and_shared_weights_are_stored_once():
    def unread():
        raise AssertionError("read too early")

    weight = lazy.Computed([1000, 1000], np.float32, "key", unread)
    twice = [Op(main=Blob(float32s=weight)), Op(main=params.Conv(weight=weight.reshape([1000, 1000, 1, 1])))]
    assert 4_000_000 < Encoded(Net(ops=twice)).size < 4_001_000


@given(st.data())
def test_any_window_of_any_recipe(data):
    array = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
    recipe = lazy.Held(array)
    for step in data.draw(st.lists(st.sampled_from(["transpose", "reshape", "slice", "join", "map"]), max_size=4)):
        axis = data.draw(st.integers(0, array.ndim - 1))
        if step == "transpose":
            perm = data.draw(st.permutations(range(array.ndim)))
            array, recipe = array.transpose(perm), recipe.transpose(perm)
        elif step == "reshape":
            array = array.reshape(data.draw(st.sampled_from([(-1,), (1, -1), (array.shape[axis], 1, -1)])))
            recipe = recipe.reshape(array.shape)
        elif step == "slice":
            start, stop = array.shape[axis] // 2, array.shape[axis]
            array, recipe = lazy.cut(array, axis, start, stop), lazy.Sliced(recipe, axis, start, stop)
        elif step == "join":
            array, recipe = np.concatenate([array, array], axis), lazy.Joined([recipe, recipe], axis)
        else:
            row = np.arange(array.shape[-1], dtype=np.float32)
            array, recipe = array + row, lazy.Mapped("add", np.add, [recipe, lazy.Held(row)], np.float32)
    np.testing.assert_array_equal(recipe.read(), array)
    for axis, size in enumerate(array.shape):
        start = data.draw(st.integers(0, size - 1))
        stop = data.draw(st.integers(start + 1, size))
        np.testing.assert_array_equal(recipe.part(axis, start, stop), lazy.cut(array, axis, start, stop))


def with_block(text):
    extra = to_bytes(Extra(attributes=[Attribute(key="onnx2mnn", s=text)]))
    return Net(extra_info=ExtraInfo(buffer=np.frombuffer(extra, np.int8)))


def test_format_1_of_the_metadata_stays_readable():
    text = (
        '{"format":1,"version":"0.1.0","options":{"fp16":true},"inputs":[["x",7,["N",null,2]]],'
        '"outputs":[["y",1,null]],"draws":[["n","","noise","n","normal",0.0,2.0]]}'
    )
    assert metadata.metadata_of(with_block(text)) == metadata.Metadata(
        "0.1.0",
        {"fp16": True},
        [metadata.Port("x", 7, ["N", None, 2])],
        [metadata.Port("y", 1, None)],
        [metadata.Draw("n", "", "noise", "n", "normal", 0.0, 2.0)],
    )


@pytest.mark.parametrize(("text", "words"), [('{"format":2}', "upgrade"), ("{", "damaged"), ("[]", "damaged")])
def test_later_or_damaged_metadata_is_an_error(text, words):
    with pytest.raises(BadFileError, match=words):
        metadata.metadata_of(with_block(text))
