"""Models outside the letter of the standard, as real exporters write them."""

import numpy as np
import pytest

from onnx2mnn.converter.load import load
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from tests.support import assert_close, assert_converts, assert_refused, feeds_for, model_of, run_onnxruntime

IMAGE = "g (float[N,3,H,6] x) => (y) "


def assert_as_twin(text, twin, *runs, opset=11, twin_opset=21, weights=None, fails="it does not know this dialect"):
    """A model that ONNX Runtime cannot run gives what it computes for `twin`."""
    with load(model_of(text, opset, weights)) as loaded:
        model = loaded.whole()
    for given in runs or [{}]:
        feeds = feeds_for(model, given)
        (want,) = run_onnxruntime(model_of(twin, twin_opset, weights), [feeds])
        assert_close(OnnxExecutor(model).run(feeds)["y"], want["y"])
    return assert_converts(model, *runs, onnxruntime_fails=fails)


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha=2.0, beta=-1.0>(x)",
        "Affine(x)",
        "Scale<scale=3.0>(x)",
        "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)",
        "ScaledTanh<alpha=2.0, beta=0.7>(x)",
        "ParametricSoftplus<alpha=2.0, beta=-30.0>(x)",
        "ThresholdedRelu(x)",
        "ThresholdedRelu<alpha=0.3>(x)",
        "Crop<border=[1, 0, 2, 1]>(x)",
        "Crop<border=[2, 1, 0, 0], scale=[2, 3]>(x)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, starts, ends, axes)",
        "LayerNormalization(x, w)",
        "LayerNormalization<axis=3, epsilon=0.5>(x, w, w)",
    ],
)
def test_operators_that_only_onnxruntime_has_at_old_opsets(node):
    weights = {"w": (6,), "starts": [0, 1], "ends": [9, -1], "axes": [3, 2]}
    assert_converts(IMAGE + "{ y = " + node + " }", {"N": 1, "H": 5}, {"N": 2}, opset=7, weights=weights)


@pytest.mark.parametrize("opset", [1, 3, 6])
def test_withdrawn_operators_in_a_model_that_is_upgraded(opset):
    text = """g (float[1,3,6,6] x) => (float[1,3,4,5] y) {
        scaled = ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)
        cropped = Crop<border=[1, 0, 0, 2]>(scaled)
        large = ThresholdedRelu(cropped)
        centred = MeanVarianceNormalization<normalize_variance=0>(large)
        y = ADD
    }"""
    old, new = text.replace("ADD", "Add<broadcast=1, axis=1>(centred, v)"), text.replace("ADD", "Add(centred, column)")
    weights = {"v": np.float32([1, 2, 3]), "column": np.float32([1, 2, 3]).reshape(3, 1, 1)}
    assert_as_twin(old, new, opset=opset, twin_opset=7, fails="", weights=weights)


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("y = ConstantFill<value=2.0, shape=[2, 3]>()", "sizes = Constant<value_ints=[2, 3]>()"),
        ("s = Shape(x) y = ConstantFill<value=2.0, input_as_shape=1>(s)", "sizes = Shape(x)"),
        (
            "y = ConstantFill<value=2.0, extra_shape=[2]>(x)",
            "s = Shape(x) more = Constant<value_ints=[2]>() sizes = Concat<axis=0>(s, more)",
        ),
        ("y = GivenTensorFill<values=[2.0, 2.0], shape=[2, 1]>()", "sizes = Constant<value_ints=[2, 1]>()"),
    ],
)
@pytest.mark.parametrize("opset", [5, 8])
def test_fills(body, sizes, opset):
    twin = IMAGE + "{ " + sizes + " y = ConstantOfShape<value=float[1] {2}>(sizes) }"
    assert_as_twin(IMAGE + "{ " + body + " }", twin, {"N": 1}, {"N": 2}, opset=opset)


@pytest.mark.parametrize("width", [3, 4])
def test_mxnet_batch_normalization_has_one_value_a_channel(width):
    text = f"g (float[2,3,4,{width}] x) => (y) {{ y = BatchNormalization<spatial=0>(x, w, w, w, v) }}"
    assert_as_twin(text, text.replace("<spatial=0>", ""), opset=8, weights={"w": (3,), "v": np.float32([1, 2, 3])})


@pytest.mark.parametrize("shape", ["2,3,4,5", "N,3,1,1", "2,3,4,W"])
def test_mxnet_prelu_has_one_slope_a_channel(shape):
    text = f"g (float[{shape}] x) => (y) {{ y = PRelu(x, w) }}"
    slopes = np.float32([0.1, 0.5, -2])
    weights = {"w": slopes, "column": slopes.reshape(3, 1, 1)}
    assert_as_twin(text, text.replace("w)", "column)"), {"W": 5}, opset=8, weights=weights)


@pytest.mark.parametrize("width", ["3", "W"])
def test_a_slope_that_fits_the_last_axis_stays_there(width):
    assert_converts(f"g (float[2,3,4,{width}] x) => (y) {{ y = PRelu(x, w) }}", {"W": 3}, weights={"w": (3,)})


def test_a_known_domain_needs_no_import():
    model = model_of("""g (bool c, float[2,3] x) => (float[2,3] y) {
        y = If(c) <then_branch = t () => (float[2,3] a) { a = com.microsoft.FastGelu(x) },
                   else_branch = e () => (float[2,3] b) { b = ai.onnx.ml.Binarizer(x) }>
    }""")
    del model.opset_import[1:]
    assert_converts(model, {"c": True}, {"c": False})


@pytest.mark.parametrize("domain", ["mmdeploy", "mmcv"])
@pytest.mark.parametrize(
    ("code", "mode", "padding"), [(0, "linear", "zeros"), (1, "nearest", "border"), (2, "cubic", "reflection")]
)
def test_grid_sampler(domain, code, mode, padding):
    head = "g (float[N,2,5,4] x, float[N,3,4,2] grid) => (y) { y = "
    own = f"{domain}.grid_sampler<interpolation_mode={code}, padding_mode={code}, align_corners={code % 2}>(x, grid) }}"
    twin = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={code % 2}>(x, grid) }}'
    assert_as_twin(head + own, head + twin)


@pytest.mark.parametrize(
    ("node", "operands"),
    [
        ("mmdeploy.MMCVModulatedDeformConv2d<padding=[1,0], WINDOW>(x, offset, mask, w, bias)", "bias, mask"),
        ("mmcv.MMCVModulatedDeformConv2d<padding=[1,0], WINDOW>(x, offset, mask, w)", ", mask"),
        ("mmdeploy.MMCVDeformConv2d<padding=[1,1,0,0], WINDOW>(x, offset, w)", ""),
        ("mmcv.MMCVDeformConv2d<padding=[1,0], bias=0, im2col_step=32, WINDOW>(x, offset, w)", ""),
    ],
)
def test_deformable_convolutions(node, operands):
    head = "g (float[1,4,5,7] x, float[1,36,3,3] offset, float[1,18,3,3] mask) => (y) { y = "
    own = node.replace("WINDOW", "stride=[2,1], dilation=[1,2], groups=2, deform_groups=2")
    twin = "DeformConv<strides=[2,1], dilations=[1,2], group=2, offset_group=2, pads=[1,0,1,0]>"
    twin += f"(x, w, offset{', ' * bool(operands)}{operands})"
    assert_as_twin(head + own + "}", head + twin + "}", weights={"w": (6, 2, 3, 3), "bias": (6,)})


@pytest.mark.parametrize(
    ("own", "twin"),
    [
        ('mmdeploy.Mark<func="backbone", id=0>(x)', "Identity(x)"),
        ("mmdeploy.Gelu(x)", "Gelu(x)"),
        (
            "mmdeploy.LayerNorm<affine=1, epsilon=0.1>(x, plane, plane)",
            "LayerNormalization<axis=2, epsilon=0.1>(x, plane, plane)",
        ),
        ("mmdeploy.TRTInstanceNormalization<epsilon=0.1>(x, v, v)", "InstanceNormalization<epsilon=0.1>(x, v, v)"),
        ("mmdeploy.GatherTopk(x, top)", "GatherND<batch_dims=1>(x, tuples)"),
        (
            "mmcv.MMCVRoiAlign<output_height=2, output_width=3, spatial_scale=0.5, aligned=1>(x, rois)",
            "RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>(x, boxes, images)",
        ),
    ],
)
def test_other_names_of_openmmlab(own, twin):
    rois, top = np.float32([[1, 0, 1, 7, 6], [0, 2, 2, 9, 5]]), np.array([[2, 0], [1, 1]])
    weights = {"plane": (4, 5), "v": (3,), "top": top, "tuples": top[..., None]}
    weights |= {"rois": rois, "boxes": rois[:, 1:], "images": [1, 0]}
    assert_as_twin(*(f"g (float[2,3,4,5] x) => (y) {{ y = {node} }}" for node in (own, twin)), weights=weights)


@pytest.mark.parametrize("shape", ["1,1", "4,4", "2,N,3,3", "2,N,N"])
def test_inverse(shape):
    assert_converts(f"g (float[{shape}] x) => (y) {{ y = com.microsoft.Inverse(x) }}", {"N": 2}, {"N": 5})


def test_inverse_pivots():
    text = "g (float[3,3] x) => (y) { y = com.microsoft.Inverse(x) }"
    assert_converts(text, {"x": [[0, 2, 0], [1e-9, 0, 3], [4, 1, 0]]})


@pytest.mark.parametrize(
    ("node", "advice"),
    [
        ("EfficientNMS_TRT(x)", "TensorRT plug-in"),
        ('Warp<plugin_version="1">(x)', "TensorRT plug-in"),
        ('ATen<operator="triu">(x)', "ONNX_ATEN_FALLBACK"),
        ("mmdeploy.TRTBatchedNMS(x)", "deploy config for ONNX Runtime"),
        ("com.microsoft.nchwc.Conv(x)", "before they optimised it"),
    ],
)
def test_a_vendors_operator_is_refused_with_how_to_do_without_it(node, advice):
    assert_refused(f"g (float[2] x) => (y) {{ y = {node} }}", advice, "--provider")
