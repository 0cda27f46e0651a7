"""`onnx2mnn.verify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from onnx import ModelProto

from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.converter.providers.loading import Provider, Providers
from onnx2mnn.converter.verify.report import Verification
from onnx2mnn.converter.verify.settings import VerifyOptions, settings_from
from onnx2mnn.converter.verify.verifier import verify_model


def verify(
    model: StrPath | ModelProto,
    converted: StrPath,
    *,
    providers: Sequence[Provider] = (),
    **options: Unpack[VerifyOptions],
) -> Verification:
    """Run `model`, a path or an `onnx.ModelProto`, and the .mnn file `converted` on the same inputs, and compare.

    Look at the result's `ok`: outputs that differ raise nothing, and nor does a model that cannot be run. A damaged
    file raises `BadFileError`, and options or inputs that do not fit raise `UsageError`.
    """
    return verify_model(model, converted, settings_from(options), Providers(providers))
