"""A product is input stages, a main loop and output stages. Each stage is one named tuple.

An output stage needs only `check` and `reference`, as in `core.gemm.Stage`. It then runs as a
separate step on every back end, with gradients and under tracing. Those in `FUSABLE` also have
fields in `GemmProblem`, and code in the kernels' epilogues.
"""

from cutegemm.stages.activation import Activation, Gate, activation_stage
from cutegemm.stages.addends import Bias, Residual
from cutegemm.stages.norm import RmsNorm
from cutegemm.stages.pairs import SumOfPairs
from cutegemm.stages.quantize import QuantizeInput, QuantizeOutput

Fusable = Bias | Activation | Gate | Residual | SumOfPairs | QuantizeOutput
# In the order in which an epilogue applies them.
FUSABLE: tuple[type[Fusable], ...] = Bias, Activation, Gate, Residual, SumOfPairs, QuantizeOutput

__all__ = [
    "FUSABLE",
    "Activation",
    "Bias",
    "Fusable",
    "Gate",
    "QuantizeInput",
    "QuantizeOutput",
    "Residual",
    "RmsNorm",
    "SumOfPairs",
    "activation_stage",
]
