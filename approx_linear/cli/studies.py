"""What `approx-linear sweep` and `approx-linear search` share."""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, get_args

import torch
import torch.distributed as dist

from approx_linear.cli import arguments
from approx_linear.cli.output import write_figure
from approx_linear.cli.workload import Workload
from approx_linear.formats.files import write_file
from approx_linear.models import calibrate, convert
from approx_linear.models.sites import products
from approx_linear.report.records import Setup
from approx_linear.report.views import Axis, matching
from approx_linear.study.candidates import gather
from approx_linear.study.mappings import UnsignedMapping, mapped
from approx_linear.study.results import Result, Search, Sweep
from approx_linear.study.scope import find_scope


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "workload",
        type=arguments.function,
        metavar="MODULE:FUNCTION",
        help="returns (model, batches, metric), where metric(output, target) is a batch's mean "
        "score; MODULE may be a .py file",
    )
    add(
        "multipliers",
        nargs="+",
        metavar="MULTIPLIER",
        help="a name, a file or a folder; formats may follow, as in 'drum; weight_format=int4'",
    )
    add("--layers", action="append", metavar="GLOB", help="the layers to use; may be repeated")
    add("--attention", action="store_true", help="use the products of attention too")
    add("--matmul", action="store_true", help="and all other products of two activations")
    add("--lower-is-better", action="store_true", help="for a metric such as a loss")
    add("--reference", metavar="MULTIPLIER", help="the circuit whose energy is 1")
    add(
        "--mapping",
        choices=get_args(UnsignedMapping),
        default="zero_point",
        help="how unsigned circuits take signed values (default: zero_point)",
    )
    arguments.add_synthesis(parser)
    add(
        "--switching",
        type=arguments.count,
        default=1,
        metavar="N",
        help="count it on N batches, or for 0 on uniform operands (default: 1)",
    )
    add("--calibrate", type=arguments.count, metavar="N", help="take ranges from N batches")
    add("--device", type=arguments.device, help="cpu, cuda or cuda:N (default: the model's)")
    stores = parser.add_mutually_exclusive_group()
    stores.add_argument("--store", default=True, metavar="FILE", help="default: in the cache")
    stores.add_argument("--no-store", action="store_true", help="keep no scores to resume from")
    add("--data", metavar="NAME", help="names the batches, so that later runs reuse the scores")
    add("--metric-name", default="Score", metavar="TEXT", help="for the page and the plot")
    add("--csv", type=arguments.output, metavar="FILE", help="write the table")
    add("--html", type=arguments.output, metavar="FILE", help="write the report")
    add("--plot", type=arguments.output, metavar="FILE", help="draw the front: .png, .pdf, .svg")
    add("--axis", choices=get_args(Axis), default="energy", help="the plot's cost")
    add("--highlight", action="append", default=[], metavar="GLOB", help="set these apart in plots")
    add("--latex", type=arguments.output, metavar="FILE", help="write the table for booktabs")
    add("--rtl", type=arguments.folder, metavar="FOLDER", help="write the chosen circuits' Verilog")


@contextmanager
def prepared(args: argparse.Namespace) -> Iterator[tuple[Workload, dict[str, Any]]]:
    """The arguments of a study. Meanwhile the user's code prints to stderr, clear of the result."""
    candidates = gather(args.multipliers)
    if all(candidate.error for candidate in candidates):
        raise ValueError(f"cannot load {candidates[0].name}: {candidates[0].error}")
    # A slip in a name should not wait for the study's end. The exact rows come later.
    names = [each.name for each in mapped(candidates, args.mapping, [])]
    matching([glob for glob in args.highlight if not glob.startswith("exact")], names)
    with redirect_stdout(sys.stderr), _ranks():
        workload = Workload.load(args.workload)
        model, device = workload.model, args.device
        if device == torch.device("cuda"):
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device is not None:
            model.to(device)
        example = workload.example()
        if args.calibrate:
            convert(model, {}, example=example)
            # A layer needs some multiplier to hold ranges. One that has its own keeps its formats.
            layers = find_scope(model, "*", args.attention, args.matmul, example).layers
            converted = products(model)
            convert(model, {name: "exact_int8" for name in layers if name not in converted})
            calibrate(model, workload.batches, max_batches=args.calibrate, distributed=False)
        study = {
            "model": model,
            "multipliers": args.multipliers,
            "evaluate": workload.evaluate(),
            "example": example,
            "layers": args.layers or "*",
            "attention": args.attention,
            "matmul": args.matmul,
            "higher_is_better": not args.lower_is_better,
            "reference": args.reference,
            "mapping": args.mapping,
            "store": False if args.no_store else args.store,
            "data": args.data,
        }
        if synthesize := args.liberty or args.synthesize:
            batches = list(itertools.islice(workload.batches, args.switching))
            study |= {"synthesize": synthesize, "workload": batches or None}
        yield workload, study


@contextmanager
def _ranks() -> Iterator[None]:
    """Under torchrun the ranks exchange only scores, for which gloo will do."""
    is_ours = "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized()
    if is_ours:
        dist.init_process_group("gloo")
    try:
        yield
    finally:
        if is_ours:
            dist.destroy_process_group()


def is_first_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"


def write(args: argparse.Namespace, result: Sweep | Search, *others: Result) -> None:
    if args.csv:
        result.to_csv(args.csv)
    shown = {"metric": args.metric_name, "highlight": args.highlight}
    if args.html:
        result.to_html(args.html, *others, title=args.workload, **shown)
    if args.plot:
        write_figure(result.plot(axis=args.axis, **shown), args.plot)
    if args.latex:
        tables = [result.sweep, result] if isinstance(result, Search) else [result, *others]
        text = "\n".join(each.to_latex(metric=args.metric_name) for each in tables)
        write_file(args.latex, text.encode())
    if args.rtl and (isinstance(result, Sweep) or result.best):
        result.to_verilog(args.rtl)


def describe(setup: Setup) -> dict[str, Any]:
    return {
        "float_score": setup.float_score,
        "higher_is_better": setup.higher_is_better,
        "energy_measure": setup.energy.label,
        "energy_is_proxy": setup.energy.is_proxy,
        "macs": setup.macs,
        "model_macs": setup.model_macs,
        "mac_share": setup.mac_share(),
        "uncounted": setup.uncounted,
    }
