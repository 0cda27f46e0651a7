"""Set ONNX2MNN_EXAMPLES to run more examples of each generator."""

import pytest

from tests.runtime_ref.onnx import layer_cases, microsoft_cases, tensor_cases
from tests.runtime_ref.onnx.differential import check_generator

GENERATORS = [*tensor_cases.GENERATORS, *layer_cases.GENERATORS, *microsoft_cases.GENERATORS]


@pytest.mark.parametrize("generate", GENERATORS, ids=lambda generate: generate.__name__)
def test_agrees_with_onnxruntime(generate):
    check_generator(generate)
