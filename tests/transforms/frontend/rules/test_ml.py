"""ai.onnx.ml's features, linear models and support vector machines, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnx2mnn.transforms.frontend.registry import builtin_registry
from tests.support import assert_converts, assert_refused
from tests.transforms.frontend.rules.ml_models import TRANSFORMS, assert_ml, ml_model, normal

X = normal(20, 3)
WHOLE = np.array([[0, 1, -2], [0, 0, 0], [-1, -3, -2], [7, 1, 0]])
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def test_every_version_of_every_operator_has_a_rule():
    for schema in onnx.defs.get_all_schemas_with_history():
        for version in range(schema.since_version, onnx.defs.onnx_ml_opset_version() + 1):
            if schema.domain == "ai.onnx.ml":
                assert any(version in rule.opsets for rule in builtin_registry().claims(schema.domain, schema.name))


@pytest.mark.parametrize("x", [X, X[0], normal(2, 3, 4), WHOLE, WHOLE.astype(np.float64)])
@pytest.mark.parametrize("count", [1, 3])
def test_scaler(x, count):
    assert_ml("Scaler", x, offset=normal(count), scale=normal(count, seed=1))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm, dtype):
    assert_ml("Normalizer", WHOLE.astype(dtype), norm=norm)


def test_binarizer():
    assert_ml("Binarizer", WHOLE.astype(np.float32), threshold=-2.0)


@pytest.mark.parametrize("values", [[5], [5, 6, 7]])
def test_imputer(values):
    assert_ml("Imputer", WHOLE, imputed_value_int64s=values, replaced_value_int64=1)
    for replaced in 0.0, np.nan:
        x = np.where(WHOLE == 1, np.nan, WHOLE).astype(np.float32)
        assert_ml("Imputer", x, imputed_value_floats=np.float32(values), replaced_value_float=replaced)


@pytest.mark.parametrize("x", [X, WHOLE[0], normal(2, 2, 3)])
@pytest.mark.parametrize("indices", [1, [2, 0, 2], [[[0], [2]]]])
def test_array_feature_extractor(x, indices):
    assert_ml("ArrayFeatureExtractor", x, np.array(indices))


def test_feature_vectorizer_cuts_and_pads():
    assert_ml("FeatureVectorizer", WHOLE, WHOLE * 2, WHOLE[:, :1], inputdimensions=[2, 5, 1])
    assert_ml("FeatureVectorizer", X[0], normal(1, 2, 2), inputdimensions=[3, 3])


@pytest.mark.parametrize("x", [WHOLE, np.array([1.7, -2.2, np.nan, 0.3, 9], np.float32)])
def test_one_hot_encoder(x):
    assert_ml("OneHotEncoder", x, cats_int64s=[1, -2, 0, 1, 2**40])


@pytest.mark.parametrize("version", [2, 4])
def test_label_encoder(version):
    keys, x = [7, -2, 2**40, 1, 7, 2**24 + 1], np.array([[7, -2, 1], [2**24, 2**24 + 1, -9]])
    assert_ml("LabelEncoder", x, version=version, keys_int64s=keys, values_int64s=range(6), default_int64=9)
    assert_ml("LabelEncoder", x, version=version, keys_int64s=[1], values_floats=[0.5])
    x = np.array([np.nan, -0.0, 2.5, -1, -3, np.inf], np.float32)
    assert_ml("LabelEncoder", x, version=version, keys_floats=[2.5, np.nan, 0, -1], values_int64s=[1, 2, 3, 4])


def test_label_encoder_with_tensors():
    keys = np.random.default_rng(0).permutation(3000)[:1000]
    tensors = {"keys_tensor": keys, "values_tensor": keys / 4, "default_tensor": np.array([-1.0])}
    tensors = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    assert_ml("LabelEncoder", np.arange(-5, 3005), version=4, **tensors)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [1, 3])
def test_linear_models(count, transform):
    attributes = {"coefficients": normal(count, 3) / 20, "intercepts": [0.2] * count, "post_transform": transform}
    assert_ml("LinearRegressor", X, targets=count, **attributes)
    if (count, transform) != (1, "PROBIT"):
        attributes["coefficients"] *= 1 if transform == "PROBIT" else 20
        assert_ml("LinearClassifier", X, classlabels_ints=[4, 9, 2][: max(count, 2)], **attributes)


def test_linear_classifier_on_one_sample_of_integers():
    assert_ml("LinearClassifier", WHOLE[0], coefficients=normal(2, 3), intercepts=normal(2), classlabels_ints=[0, 1])


def machine(kernel):
    return {"support_vectors": normal(8, 3, seed=1), "kernel_type": kernel, "kernel_params": [0.4, -0.3, 3]}


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_regressor(kernel, one_class):
    assert_ml(
        "SVMRegressor", X, n_supports=8, coefficients=normal(8), rho=[0.1], one_class=one_class, **machine(kernel)
    )


def test_rbf_kernel_keeps_its_digits_far_from_the_origin():
    for offsets in 1000, np.repeat([[1000], [-1000]], 4, 0):
        attributes = machine("RBF") | {"support_vectors": (normal(8, 3, seed=1) + offsets).astype(np.float32)}
        assert_ml("SVMRegressor", X + 1000, n_supports=8, coefficients=normal(8), rho=[0.0], **attributes)


def classifier(counts, kernel="RBF"):
    attributes = {"vectors_per_class": counts, "classlabels_ints": [4, 9, 2, 6][: len(counts)]} | machine(kernel)
    pairs = len(counts) * (len(counts) - 1) // 2
    return attributes | {"coefficients": normal(len(counts) - 1, 8, seed=2), "rho": normal(pairs) / 9}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("counts", [[3, 5], [3, 1, 2, 2]])
def test_svm_classifier_with_probabilities(counts, kernel):
    attributes = classifier(counts, kernel)
    pairs = len(attributes["rho"])
    assert_ml("SVMClassifier", X, prob_a=normal(pairs) - 2, prob_b=normal(pairs, seed=1), **attributes)


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("counts", [[3, 5], [3, 1, 4]])
def test_svm_classifier_with_votes(counts, transform):
    assert_ml("SVMClassifier", X, post_transform=transform, **classifier(counts))


@pytest.mark.parametrize("weights", [normal(2, 3), abs(normal(2, 3)), normal(3, 3)])
def test_svms_without_support_vectors(weights):
    attributes = {"rho": [0.1], "kernel_params": [0.0] * 3}
    assert_ml("SVMClassifier", X, coefficients=weights, classlabels_ints=[4, 9, 2][: len(weights)], **attributes)
    assert_ml("SVMRegressor", X, coefficients=weights[0], n_supports=0, **attributes)


def test_no_samples():
    model = ml_model("SVMClassifier", X, prob_a=normal(3), prob_b=normal(3), **classifier([3, 1, 4]))
    assert_converts(model, {"N": 2}, {"N": 0}, {"N": 3})


@pytest.mark.parametrize(
    ("op_type", "attributes", "words"),
    [
        ("ZipMap", {"classlabels_int64s": [0, 1, 2]}, ["zipmap=False", "'x0' with --outputs"]),
        ("LinearClassifier", {"coefficients": normal(6), "classlabels_strings": ["a", "b"]}, ["integer labels"]),
        ("LabelEncoder", {"keys_floats": [1.0], "values_strings": ["a"]}, ["no string tensors"]),
        ("LinearRegressor", {"coefficients": normal(4)}, ["4 features, not 3"]),
        ("LinearRegressor", {"coefficients": normal(3), "post_transform": "TANH"}, ["TANH"]),
        ("SVMClassifier", classifier([3, 5]) | {"rho": [1.0, 2.0]}, ["do not fit"]),
        ("Scaler", {"scale": normal(2), "offset": normal(2)}, ["2 features"]),
    ],
)
def test_refusals(op_type, attributes, words):
    assert_refused(ml_model(op_type, X, **attributes), *words)
