"""Asks NVIDIA's driver for the largest cluster that a device can run."""

from typing import cast

MAX_CLUSTER = 8  # a larger one is not portable
# A cluster lies in one GPC, and no GPU has over 12 of those. So with this many SMs, any one fits.
AMPLE_SMS = 12 * MAX_CLUSTER
EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\0"


def largest_cluster(index: int, shared_bytes: int) -> int:
    """For CTAs that each take this much shared memory."""
    from cuda.bindings import driver

    def call(name: str, *arguments: object) -> object:
        error, *results = getattr(driver, name)(*arguments)
        if error != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {error!r}, on GPU {index}.")
        return results[0] if results else None

    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index)))
    try:
        kernel = call("cuModuleGetFunction", call("cuModuleLoadData", EMPTY_KERNEL), b"empty")
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", kernel, attribute, shared_bytes)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = MAX_CLUSTER, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
        config.sharedMemBytes = shared_bytes
        size = cast(int, call("cuOccupancyMaxPotentialClusterSize", kernel, config))
        return min(size, MAX_CLUSTER)
    finally:
        call("cuCtxPopCurrent")
