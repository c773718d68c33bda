"""Calls that an earlier release recorded as another op than they are now."""


def upgrade_call(op: str, problem: dict) -> tuple[str, dict]:
    """Up to version 3, the gradient of experts was an op of its own, and had no sizes."""
    if op != "grouped_outer":
        return op, problem
    dtype, groups = problem["dtype"], problem.get("groups", 1)
    format = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}[dtype]
    operand = {"format": format, "dtype": dtype, "strides": [1, 256]}
    operand["aligned"] = problem.get("aligned", True)
    sizes = {"m": 256, "n": 256, "k": 256, "out_strides": [256, 1]}
    ragged = {"batches": {"count": groups, "a": {}, "b": {}}, "ragged_k": True}
    return "gemm", {"a": operand, "b": operand, "out_dtype": dtype, **sizes, **ragged}
