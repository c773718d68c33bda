from contextlib import nullcontext

import torch
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.v1.worker import cpu_worker, gpu_worker


class Worker(cpu_worker.CPUWorker):
    def __init__(self, *arguments, **options):
        """The stock CPU worker would bind a NUMA node, in C++."""
        gpu_worker.Worker.__init__(self, *arguments, **options)
        self.parallel_config.disable_custom_all_reduce = True

    def _maybe_get_memory_pool_context(self, *arguments, **options):
        return nullcontext()


@FusedTopKRouter.register_oot
class Router(FusedTopKRouter):
    def _compute_routing(self, hidden_states, router_logits, indices_type, **options):
        weights, ids = router_logits.float().softmax(-1).topk(self.top_k)
        total = weights.sum(-1, keepdim=True) if self.renormalize else 1
        return weights / total, ids.to(indices_type or torch.int32)


class Passes(PostGradPassManager):
    def configure(self, config):
        """It leaves out the one pass that names vLLM's C++ ops."""
        super().configure(config)
        self.fix_functionalization = self.post_cleanup
