"""Whether this process can launch a CuTe kernel. With an older CUDA, a launch would end it."""

import ctypes

import torch

OLDEST_CUDA = 12, 8  # that the DSL's launch library works with


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver supports, or None if torch uses no such driver."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return None
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value // 1000, version.value % 1000 // 10


def cuda_fault() -> str | None:
    """What is too old, and the fix."""
    built_for, driver = torch.version.cuda, driver_cuda()
    if built_for and tuple(map(int, built_for.split(".")[:2])) < OLDEST_CUDA:
        return f"this torch is built for CUDA {built_for}. Install one for CUDA 12.8 or later."
    if driver and driver < OLDEST_CUDA:
        found = f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}"
        return f"{found}. Install driver 570 or later, which supports CUDA 12.8."
    return None
