// Linked around a kernel's host code: loads the lowered cubin in place of the embedded one.
#include <cuda_runtime_api.h>
#include <stdint.h>

__asm__(".section .rodata\n.balign 64\nlowered_cubin: .incbin \"lowered.cubin\"\n.text");
extern const char lowered_cubin[] __attribute__((visibility("hidden")));

extern __typeof__(cudaLibraryLoadData) __real_cudaLibraryLoadData;
extern __typeof__(cudaLaunchKernelExC) __real_cudaLaunchKernelExC;

cudaError_t __wrap_cudaLibraryLoadData(cudaLibrary_t* library, const void* embedded) {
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
