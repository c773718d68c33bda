"""Find the fastest kernel for each of your shapes, and keep it in a table."""

import argparse
import re
import sys
from argparse import Namespace
from pathlib import Path

import torch

from cutegemm.core import settings
from cutegemm.dispatch import table
from cutegemm.dispatch.shape import Shape
from cutegemm.jit.pool import usual_jobs
from cutegemm.tools.shapes import cells, files, gather, models
from cutegemm.tools.tune import candidates, check
from cutegemm.tools.tune.run import tune


def count(text: str) -> int:
    return cells.size(text.strip())


def counts(text: str) -> list[int]:
    return [count(cell) for cell in text.split(",")]


def percentage(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
    return value


def shard(text: str) -> slice:
    """Shards may be counted from 0 or from 1."""
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, such as 1/4")
    return slice(int(match[1]) % int(match[2]), None, int(match[2]))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m cutegemm.tune", description=__doc__)
    add = parser.add_argument_group("what to tune").add_argument
    add("--shapes", type=Path, metavar="FILE", help="CSV with the columns M, N and K")
    add("--from", dest="record", type=Path, metavar="FILE", help="what CUTEGEMM_RECORD wrote")
    add("--model", type=Path, metavar="CONFIG", help="a Hugging Face config.json")
    add("--tp", type=count, default=1, metavar="N", help="the model's tensor-parallel ranks")
    add("--m", type=counts, default=models.ROWS, help="the model's values of M, such as 1,16,512")
    add("--unfused", action="store_true", help="keep the model's Q, K, V, gate and up apart")
    add("--moe", action="store_true", help="take the grouped products of experts instead")
    add("--formats", help="for shapes that name none, such as fp8_block,bf16:nvfp4 (default: bf16)")
    add("--shard", type=shard, default=slice(None), metavar="I/N", help="only this part of them")
    add("--dry-run", action="store_true", help="print the shapes as CSV; needs no GPU")
    add = parser.add_argument_group("how").add_argument
    add("--out", type=Path, metavar="TABLE", help="default: $CUTEGEMM_TUNED, or tuned.csv")
    add("--retune", action="store_true", help="also tune the shapes that already have rows")
    add("--min-improvement", type=percentage, default=3.0, metavar="PERCENT", help="default: 3")
    most = "from the GPU's own back end; others get an eighth (default: %(default)s)"
    add("--candidates", type=count, default=candidates.USUAL_COUNT, metavar="N", help=most)
    add("--timeout", type=count, default=30, metavar="SECONDS", help="default: 30 a candidate")
    add("--jobs", type=count, default=usual_jobs(), metavar="N", help="parallel builds")
    add = parser.add_argument_group("tables; these need no GPU").add_argument
    add("--merge", type=Path, nargs="+", metavar="TABLE", help="join tables into --out")
    add("--check", type=Path, nargs="*", metavar="TABLE", help="default: the shipped tables")
    return parser


def shapes_of(options: Namespace) -> list[Shape]:
    shapes = gather.from_file(options.shapes, options.formats) if options.shapes else []
    recorded = gather.from_record(options.record) if options.record else []
    shapes += [shape for shape in recorded if bool(shape.number("experts")) == options.moe]
    if options.model:
        model = models.Model(options.model, options.tp)
        if options.moe:
            shapes += gather.from_experts(model, options.m, options.formats)
        else:
            shapes += gather.from_model(model, options.m, not options.unfused, options.formats)
    return list(dict.fromkeys(shapes))[options.shard]


def act(options: Namespace, out: Path) -> list[str]:
    """Returns the errors to report."""
    if options.check is not None:
        paths = options.check or sorted(table.SHIPPED.glob("*.csv"))
        if not (faults := [fault for path in paths for fault in check.faults(path)]):
            print(f"No faults in {', '.join(map(str, paths))}.")
        return faults
    if options.merge:
        table.update(out, [row for path in options.merge for row in table.read(path)])
        print(f"{out} now has {len(table.read(out))} rows.")
        return []
    shapes = shapes_of(options)
    if options.dry_run:
        files.write(shapes, sys.stdout)
        return []
    if not torch.cuda.is_available():
        return ["tuning needs a GPU, and none was found. --dry-run needs none."]
    return tune(shapes, out, options, "cuda")


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    has_shapes = bool(options.shapes or options.record or options.model)
    if has_shapes + bool(options.merge) + (options.check is not None) != 1:
        parser.error("name some shapes (--shapes, --from, --model), or --merge, or --check")
    if options.dry_run and not has_shapes:
        parser.error("--dry-run goes with --shapes, --from or --model")
    if options.moe and not (options.model or options.record):
        parser.error("--moe goes with --model or --from")
    out = options.out or settings.tuned_table() or Path("tuned.csv")
    try:
        errors = act(options, out)
    except (ValueError, OSError) as error:
        errors = [str(error)]
    except KeyboardInterrupt:
        parser.exit(130, f"\nStopped. Run it again, without --retune, to go on from {out}.\n")
    if errors:
        parser.exit(1, "".join(f"error: {error}\n" for error in errors))


if __name__ == "__main__":
    main()
