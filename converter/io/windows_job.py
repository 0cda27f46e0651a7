"""Wraps a job object, which is how Windows ends a child and all that it has started when the parent dies."""

from __future__ import annotations

import ctypes
import sys

assert sys.platform == "win32"

_EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101
_kernel = ctypes.WinDLL("kernel32")
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = ctypes.c_void_p


class WindowsJob:
    """Holds a process. `close` kills it with its descendants, and so does our own end, however it comes."""

    def __init__(self, pid: int) -> None:
        self._handle = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two times of 64 bits.
        limits = (ctypes.c_uint32 * (36 if sys.maxsize > 2**32 else 28))(0, 0, 0, 0, _KILL_ON_CLOSE)
        _kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        process = ctypes.c_void_p(_kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
        _kernel.AssignProcessToJobObject(self._handle, process)  # it fails for a process that has already ended
        _kernel.CloseHandle(process)

    def close(self) -> None:
        _kernel.CloseHandle(self._handle)
