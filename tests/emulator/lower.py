"""Rewrites PTX so that each Blackwell-only instruction calls its software version."""

import re

KINDS = {"f16": 0, "f8f6f4": 1, "i8": 2, "mxf8f6f4": 3, "mxf4": 4, "mxf4nvf4": 4}
ELEMENTS = {"e4m3": 0, "e5m2": 1, "e2m1": 2}
# Tensor memory is kept by CTA number, so two launches of a kernel must not overlap.
DROPPED = ("setmaxnreg", "griddepcontrol.launch_dependents")
OPCODES = [
    *map(re.escape, (*DROPPED, "tcgen05", "mma.sync", "cp.async.bulk.tensor")),
    r"cvt\.rn\.(?:f16x2\.e2m1x2|bf16x2\.e\dm\dx2)",
    r"(?:add|sub|mul|fma)(?=[\w.]*\.f32x2)",
    r"(?:ld|st)(?=\.global[\w.:]*\.(?:v8\.\w32|v4\.\w64))",
]
STATEMENT = re.compile(rf"(?:@(!?)([%\w]+)\s+)?\b((?:{'|'.join(OPCODES)})[\w.:]*)([^;]*);")
OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^\s,]+")
HEADER = re.compile(r"(?m)^\.(version|target|address_size|minnctapersm|maxnreg)\b.*$")
SCRATCH = ".reg .b32 bw<4>; .reg .f32 bwf<6>; .reg .b64 bwd; .reg .pred bwp;"


def lower(ptx):
    """The kernel in Hopper's instructions. What has no emulation stays, and ptxas names it."""
    return STATEMENT.sub(lower_statement, HEADER.sub("", ptx.rstrip("\0")))


def lower_statement(match):
    negated, guard, opcode, text = match.groups()
    operands = OPERAND.findall(text)
    if opcode.startswith(DROPPED):
        return ""
    if opcode.startswith("tcgen05"):
        body = tensor_memory(opcode, operands)
    elif "complete_tx" in opcode:
        body = tensor_load(opcode, operands)
    elif "block_scale" in opcode:
        body = scaled_warp_mma(opcode, operands)
    elif opcode.startswith(("ld.", "st.")):
        body = wide_access(opcode, operands)
    elif opcode.startswith("cvt"):
        body = widened_pair(opcode, operands)
    elif "f32x2" in opcode:
        body = packed_arithmetic(opcode, operands)
    else:
        return match[0].replace(".kind::f8f6f4", "")
    if body is None:
        return match[0]
    skip = f"@{'' if negated else '!'}{guard} bra BW_SKIP;" if guard else ""
    return f"{{ {SCRATCH} {skip} {body} BW_SKIP: }}"


def items(operand):
    return [item.strip() for item in operand.strip("[]{}").split(",")]


def statement(opcode, *operands):
    return f"{opcode} {', '.join(map(str, operands))};"


def call(function, *arguments, result=None):
    target = f"({result}), " if result else ""
    return f"\ncall {target}{function}, ({', '.join(map(str, arguments))});"


def address(operand, register):
    """Statements that put the value of `[base+offset]` in a 32-bit register."""
    base, _, offset = operand.strip("[] ").partition("+")
    load = statement("cvt.u32.u64" if base.startswith("%rd") else "mov.u32", register, base)
    return load + statement("add.u32", register, register, offset or 0)


def widen(operand, register):
    return statement("mov.u32" if operand.isdigit() else "cvt.u32.u16", register, operand)


def widened_pair(opcode, operands):
    """FP16 holds every FP4 and FP8 value, so a conversion to BF16 may pass through it."""
    *_, target, source = opcode.split(".")
    body = statement(f"cvt.rn.f16x2.{source}", *operands)
    if source == "e2m1x2":
        body = statement("cvt.u32.u8", "bw0", operands[1])
        body += call("bw_fp4_pair", "bw0", result=operands[0])
    if target == "f16x2":
        return body
    floats = "cvt.f32.f16 low, h0; cvt.f32.f16 high, h1;"
    body += f"{{ .reg .b16 h0, h1; .reg .f32 low, high; mov.b32 {{h0, h1}}, {operands[0]}; {floats}"
    return body + statement("cvt.rn.bf16x2.f32", operands[0], "high", "low") + "}"


def tensor_memory(opcode, operands):
    verb, ctas = opcode.split(".")[1], 2 if "cta_group::2" in opcode else 1
    if verb.startswith(("wait", "fence", "relinquish")):
        return "fence.acq_rel.gpu;"
    if verb == "alloc":
        return address(operands[0], "bw0") + call("bw_alloc", "bw0", operands[1])
    if verb == "dealloc":
        return call("bw_dealloc", *operands)
    if verb == "commit":
        mask = widen(operands[1] if "multicast" in opcode else "0", "bw1")
        return address(operands[0], "bw0") + mask + call("bw_commit", "bw0", "bw1")
    if verb == "cp" and opcode.endswith("32x128b.warpx4"):
        return address(operands[0], "bw0") + call("bw_copy_scales", ctas, "bw0", operands[1])
    if verb in ("ld", "st") and (shape := re.search(r"\.aligned\.\d+x(\d+)b\.x\d+\.b32$", opcode)):
        return register_access(verb, shape[1], operands)
    if verb == "mma" and not re.search(r"\.(sp|ws)\.", opcode):
        return tensor_mma(opcode, ctas, operands)
    return None


def register_access(verb, width, operands):
    order = 1 if verb == "ld" else -1
    registers, where = operands[::order]
    return address(where, "bw0") + "".join(
        call("bw_register_cell", "bw0", width, i, result="bwd")
        + "cvta.to.global.u64 bwd, bwd;"
        + statement(f"{verb}.global.cg.b32", *(register, "[bwd]")[::order])
        for i, register in enumerate(items(registers))
    )


def tensor_mma(opcode, ctas, operands):
    kind = re.search(r"kind::(\w+)", opcode)[1]
    block = 0 if not kind.startswith("mx") else 16 if re.search(r"block16|4X", opcode) else 32
    addresses = operands[0], *(operands[4:6] if block else ("[0]", "[0]"))
    in_tmem = operands[1].startswith("[")
    a = (
        address(operands[1], "bw0") + "cvt.u64.u32 bwd, bw0;"
        if in_tmem
        else f"mov.b64 bwd, {operands[1]};"
    )
    arguments = "bw0", "bwd", *operands[2:4], "bw1", "bw2", "bw3", int(in_tmem)
    return (
        a
        + "".join(address(operand, f"bw{i}") for i, operand in enumerate(addresses))
        + f"mov.pred bwp, {operands[-1]}; selp.u32 bw3, 1, 0, bwp;"
        + call("bw_mma", ctas, KINDS[kind], block, *arguments)
    )


def tensor_load(opcode, operands):
    destination, source, barrier, *rest = operands
    tensor_map, inner, *outer = (item.strip("{}") for item in items(source))
    locate = call("bw_inner_coordinate", tensor_map, inner, result="bw1")
    source = f"[{tensor_map}, {{{', '.join(['bw1', *outer])}}}]"
    plain = re.sub(r"\.cta_group::\d", "", opcode)
    if "cta_group::2" not in opcode:
        return locate + statement(plain, destination, source, barrier, *rest)
    mask = rest.pop(0) if "multicast" in opcode else "0"
    return (
        locate
        + call("bw_start_pair_load", tensor_map, result="bw0")
        + statement(plain.replace(".multicast::cluster", ""), destination, source, "[bw0]", *rest)
        + address(destination, "bw1")
        + address(barrier, "bw2")
        + widen(mask, "bw3")
        + call("bw_finish_pair_load", tensor_map, "bw1", "bw2", "bw3")
    )


def scaled_warp_mma(opcode, operands):
    d, a, b, c, scale_a, select_a, scale_b, select_b = map(items, operands)
    elements = re.findall(r"\.(e\dm\d)", opcode)
    if not set(elements) <= set(ELEMENTS) or ("mxf8f6f4" in opcode and "e2m1" in elements):
        return None
    stated = re.search(r"scale_vec::(\d)X", opcode)
    scales = stated[1] if stated else 1 if "mxf8f6f4" in opcode else 2
    shared = [*map(ELEMENTS.get, elements), scales, int("ue8m0" in opcode), *a, *b]
    shared += [*scale_a, "bw0", "bw1", *scale_b, "bw2", "bw3"]
    code = [widen(selector, f"bw{i}") for i, selector in enumerate(select_a + select_b)]
    for i in range(4):
        code.append(call("bw_warp_mma", i, *shared, result=f"bwf{i}"))
        code.append(statement("add.f32", f"bwf{i}", f"bwf{i}", c[i]))
    return "".join(code + [statement("mov.b32", d[i], f"bwf{i}") for i in range(4)])


def packed_arithmetic(opcode, operands):
    result, *sources = operands
    code = [f"mov.b64 {{bwf{2 * i}, bwf{2 * i + 1}}}, {x};" for i, x in enumerate(sources)]
    for half in (0, 1):
        halves = [f"bwf{2 * i + half}" for i in range(len(sources))]
        code.append(statement(opcode.replace("f32x2", "f32"), f"bwf{half}", *halves))
    return "".join(code) + f"mov.b64 {result}, {{bwf0, bwf1}};"


def wide_access(opcode, operands):
    """A 256-bit global load or store, as two of 128 bits."""
    order = 1 if opcode.startswith("ld") else -1
    registers, where = operands[:2][::order]
    values, (base, _, offset) = items(registers), where.strip("[] ").partition("+")
    half = len(values) // 2
    narrow = f"{opcode[:2]}.global.v{half}.{opcode.rsplit('.', 1)[1]}"
    code = []
    for i in (0, 1):
        part = "{" + ", ".join(values[i * half : (i + 1) * half]) + "}"
        code.append(statement(narrow, *(part, f"[{base}+{int(offset or 0) + 16 * i}]")[::order]))
    return "".join(code)
