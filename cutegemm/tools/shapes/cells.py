"""Reads the cells of a shape file, however people and spreadsheets spell them."""

import re

from cutegemm.common.host.limits import MAX_SIZE
from cutegemm.dispatch.shape import GROUPED_OPTIONS, OPTIONS
from cutegemm.formats.descriptors import FORMATS

DTYPES = {
    "bfloat16": ("bf16", "bfloat16"),
    "float16": ("fp16", "f16", "float16", "half"),
    "float32": ("fp32", "f32", "float32", "float"),
    "int32": ("int32", "i32"),
}
PLAIN_FORMATS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
YES, NO = ("true", "yes", "y", "t", "1", "1.0"), ("false", "no", "n", "f", "0", "0.0", "none", "")


def size(cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise ValueError("that could be thousands or a decimal. Write plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([\s,.'\u2019_])\d{3}(\1\d{3})*(?!\1)([.,]0{1,2})?", cell):
        cell = re.sub(r"[.,]0{1,2}$|\D", "", cell)
    if match := re.fullmatch(r"(\d)[.,]?(\d*)[eE]\+?0?(\d)", cell):
        first, rest, power = match[1], match[2], int(match[3])
        if len(rest) < power:  # a spreadsheet shows 4096 as 4.10E+03
            raise ValueError("that may have been rounded. Write plain digits")
        cell = f"{first}{rest[:power]}.{rest[power:]}"
    match = re.fullmatch(r"\+?(\d{1,10})([.,]0*)?", cell)
    if not match or not 0 < int(match[1]) <= MAX_SIZE:
        raise ValueError("a size must be a whole number above 0 and below 2^31, such as 4096")
    return int(match[1])


def truth(cell: str) -> bool:
    if cell.lower() not in YES + NO:
        raise ValueError("write True or False")
    return cell.lower() in YES


def dtype(cell: str) -> str:
    if name := _dtype(_word(cell)):
        return name
    raise ValueError("use bf16, fp16, fp32 or int32")


def format(cell: str) -> str:
    word = _word(cell)
    name = PLAIN_FORMATS.get(_dtype(word) or "", "fp8" if word.startswith("float8_e") else word)
    if name not in FORMATS:
        raise ValueError(f"use one of {', '.join(FORMATS)}")
    return name


def options(cell: str) -> str:
    words = cell.lower().split()
    known = *OPTIONS, *GROUPED_OPTIONS
    if not all(re.fullmatch(re.sub("<.>", "[1-9][0-9]{0,5}", "|".join(known)), x) for x in words):
        raise ValueError(f"use any of {', '.join(known)}, with spaces between them")
    return " ".join(words)


def _word(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower()).removeprefix("torch.")


def _dtype(word: str) -> str | None:
    return next((name for name, spellings in DTYPES.items() if word in spellings), None)
