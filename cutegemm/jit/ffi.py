"""Imports TVM-FFI, and undoes what that does to the process.

Its library takes over segmentation faults as it loads, which would silence Python's `faulthandler`
and any crash reporter. Every other module gets `tvm_ffi` from here.
"""

import ctypes
import signal
import sys

_libc, _excepthook = ctypes.CDLL(None), sys.excepthook
_handler = ctypes.create_string_buffer(256)  # which has room for a `struct sigaction`
_libc.sigaction(signal.SIGSEGV, None, _handler)
try:
    import tvm_ffi
    from tvm_ffi import libinfo
finally:
    _libc.sigaction(signal.SIGSEGV, _handler, None)
    sys.excepthook = _excepthook

__all__ = ["libinfo", "tvm_ffi"]
