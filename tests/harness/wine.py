"""Skipping what does not work under Wine, for reasons that are not ours."""

import ctypes
import sys

import pytest

NO_TOKENIZERS = "tokenizers needs bcryptprimitives.dll, which Wine 8 lacks"


def skip_under_wine(reason):
    if sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"):
        pytest.skip(f"under Wine, {reason}", allow_module_level=True)
