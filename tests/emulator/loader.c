// Linked around a kernel's host code: loads the lowered cubin in place of the embedded one.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

__asm__(".data\n.balign 64\nlowered_cubin: .incbin \"lowered.cubin\"\nlowered_end:\n.text");
extern __attribute__((visibility("hidden"))) char lowered_cubin[], lowered_end[];

extern __typeof__(cudaLibraryLoadData) __real_cudaLibraryLoadData;
extern __typeof__(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;

cudaError_t __wrap_cudaLibraryLoadData(cudaLibrary_t* library, const void* embedded) {
  // A copy to the GPU would not do, because a kernel may be loaded during a graph's capture.
  char* placeholder = memmem(lowered_cubin, lowered_end - lowered_cubin, "!scratch", 8);
  const uint64_t address = strtoull(getenv("EMULATOR_SCRATCH"), 0, 10);
  if (placeholder) memcpy(placeholder, &address, sizeof address);
  return __real_cudaLibraryLoadData(library, lowered_cubin, 0, 0, 0, 0, 0, 0);
}

// Hopper's TMA has no 4-bit element (format 11): halve the innermost extent and box, and load
// bytes.
static void retype_as_bytes(uint32_t* map) {
  const int packed = (map[2] >> 7 & 15) == 11;
  map[31] = packed ? 0xf4f4f4f4 : 0;
  if (!packed) return;
  map[2] &= ~(15u << 7);
  map[8] /= 2;
  map[13] = (map[13] & 0xffffff) | map[13] >> 25 << 24;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                       void** arguments) {
  static const int maps[] = {TENSOR_MAPS - 1};  // their places among the arguments, then -1
  for (const int* index = maps; *index >= 0; ++index) retype_as_bytes(arguments[*index]);
  return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
