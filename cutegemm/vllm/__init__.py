"""The plugin behind `vllm serve MODEL --quantization cutegemm`. Only vLLM imports its modules."""

NAME, TESTED = "cutegemm", "0.36.0"


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from cutegemm.vllm.config import CutegemmConfig

    register_quantization_config(NAME)(CutegemmConfig)
