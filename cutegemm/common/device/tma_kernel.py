"""The launch that the warp-specialised GEMMs share: those of sm90, sm100 and sm120."""

from collections.abc import Callable

from cuda.bindings.driver import CUstream
from cutlass.cutlass_dsl import KernelLauncher

from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape
from cutegemm.common.device.producer import TmaBox
from cutegemm.common.device.stage_scales import scale_maps
from cutegemm.common.device.store import TmaStore


class TmaGemmKernel(GemmKernel):
    boxes: list[TmaBox]
    # It takes the tensor maps of both operands, of the output and of the scales, then the params.
    kernel: Callable[..., KernelLauncher]

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        """A cluster holds the CTAs that share loads, times the splits of K."""
        spec = self.spec
        boxes = [box.fitted(spec, params, mode) for mode, box in enumerate(self.boxes)]
        maps_a, maps_b = (box.operand_maps(spec, params, mode) for mode, box in enumerate(boxes))
        tma_out = TmaStore.describe(spec, params)
        self.kernel(maps_a, maps_b, tma_out, scale_maps(spec, params), params).launch(
            grid=(shape.ctas, shape.split_k, 1),
            cluster=(spec.cluster_size, shape.split_k, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=spec.config.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )
