"""A vLLM platform on which the real engine runs with no GPU and no C++ build.

torch stands in for vLLM's attention and routing kernels. It subclasses internals, so pin vLLM.
"""


def platform():
    return "torch_cpu.platform.TorchCpu"
