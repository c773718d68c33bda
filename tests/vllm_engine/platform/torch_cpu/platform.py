import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

# vLLM calls this at exit on any platform but its own CPU one, and it needs an accelerator.
torch.accelerator.empty_host_cache = lambda: None


class TorchCpu(CpuPlatform):
    _enum = PlatformEnum.OOT  # so each of vLLM's custom ops runs its form in torch

    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def get_pass_manager_cls(cls):
        return "torch_cpu.worker.Passes"

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **options):
        return "torch_cpu.attention.Backend"

    @classmethod
    def check_and_update_config(cls, config):
        """The stock CPU platform would turn off the compiler that GPUs use."""
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "torch_cpu.worker.Worker"
        mode = config.compilation_config.mode
        super().check_and_update_config(config)
        config.compilation_config.mode = mode
