"""A back end whose configs misbehave. The tuner's worker imports it, so it is kept light."""

import os
import time

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.kernel import Kernel
from cutegemm.reference.gemm import gemm


class Unreliable(Kernel):
    name, problem_type = "fake.gemm", GemmProblem

    def __init__(self, *configs):
        self.configs = configs

    def refusal(self, problem, gpu):
        return None

    def candidates(self, problem, gpu):
        return self.configs

    def estimate_us(self, problem, config, gpu):
        return self.configs.index(config)

    def bind(self, problem, config, gpu):
        def launch(args):
            if config == "crashes":
                os._exit(9)
            if config == "raises":
                raise RuntimeError("out of registers")
            time.sleep({"hangs": 600, "slow": 0.2}.get(config, 0))
            if config != "writes nothing":
                gemm(problem, args)
            if config == "one wrong value":
                args.out[-1, -1] += 3

        return launch
