"""The Python that has MNN 3.0.0: the oldest runtime that we write for, and a build with fast math."""

import os

import pytest

OLD_PYTHON = os.environ.get("ONNX2MNN_OLD_PYTHON")
needs_old = pytest.mark.skipif(not OLD_PYTHON, reason="set ONNX2MNN_OLD_PYTHON to a Python with MNN 3.0.0 and numpy")
