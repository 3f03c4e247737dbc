"""Show the machine, the kernel chosen for each op, and why the others were passed over."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial

from mla_dispatch.cli.arguments import add_model_arguments, byte_count, positive_int, token_count
from mla_dispatch.cli.doctor.imports import probe_apart
from mla_dispatch.cli.doctor.question import ask
from mla_dispatch.cli.doctor.recording import read_recording
from mla_dispatch.cli.doctor.render import print_report
from mla_dispatch.cli.doctor.report import Report
from mla_dispatch.cli.doctor.supervisor import Supervisor
from mla_dispatch.cli.doctor.verify import verify_candidates
from mla_dispatch.documents import expand_home
from mla_dispatch.errors import ConfigError
from mla_dispatch.integrations import sglang, vllm
from mla_dispatch.probing.cards import parse_architecture, suppose, with_cuda_torch
from mla_dispatch.probing.gpu import resolve_device
from mla_dispatch.probing.machine import probe_without, with_idle_gpus_noted
from mla_dispatch.runtime.planner import decide_request

EXIT_NOT_READY = 1
IMPORT_SECONDS = 30
VERIFY_SECONDS = 300  # a vendor's first call may compile for minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.set_defaults(model=None, tp=None, kv_cache_dtype=None)  # what is not given may come from --env
    parser.add_argument("--memory", type=byte_count, metavar="SIZE", help="memory for one rank's cache, as in 40G")
    parser.add_argument("--verbose", "-v", action="store_true", help="also list slower kernels, and other cards'")
    parser.add_argument("--verify", action="store_true", help="run every candidate against the reference")
    parser.add_argument(
        "--timeout", type=positive_int, default=VERIFY_SECONDS, metavar="S", help="seconds that --verify gives a kernel"
    )
    parser.add_argument(
        "--import-timeout",
        type=positive_int,
        default=IMPORT_SECONDS,
        metavar="S",
        help="seconds for a library to load, up to --timeout",
    )
    parser.add_argument("--strict", action="store_true", default=None, help="fail without a GPU, or on a torch kernel")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, which --env reads back")

    where = parser.add_argument_group("the machine").add_mutually_exclusive_group()
    where.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N; by default the first GPU, if there is one")
    where.add_argument("--arch", metavar="GPU", help="suppose this GPU, as in sm120, H100 or 'RTX 4090'")
    where.add_argument("--env", metavar="FILE", help="decide for a recorded environment or --json report")

    options = parser.add_argument_group("the options of md.plan", "N may be written as 128k or 1M")
    options.add_argument("--index-cache-dtype", metavar="D", help="fp8 or fp4")
    for name in ("--page-size", "--max-tokens", "--max-context"):
        options.add_argument(name, type=token_count, metavar="N")
    options.add_argument("--deterministic", action="store_true", default=None)
    options.add_argument("--batch-invariant", action="store_true", default=None)
    options.add_argument("--backend", action="append", metavar="OP=NAME", help="force an op's backend")
    options.add_argument("--disable", action="append", metavar="NAMES", help="backends to leave out, and not import")
    options.add_argument("--matrix", metavar="FILE", help="another capability matrix")
    options.add_argument("--scales", choices=("pow2", "arbitrary"), help="arbitrary decides for a wrapped cache")
    parser.epilog = "Exit status: 0 ready; 1 an op has no kernel, or --verify or --strict found a fault; 2 bad input."


def run(args: argparse.Namespace) -> int:
    if args.verify and (args.arch is not None or args.env is not None):
        raise ConfigError("--verify launches kernels on this machine, so it cannot go with --arch or --env")
    with _stdout_kept_clean():
        report = _examine(args) if args.env is None else _replay(args)
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print_report(report, args.verbose)
    return EXIT_NOT_READY if report.faults else 0


def _examine(args: argparse.Namespace) -> Report:
    question = ask(args)
    request = question.request(args.matrix)
    sm = None if args.arch is None else parse_architecture(args.arch)
    device = resolve_device("cpu" if sm else args.device)
    with Supervisor(min(args.import_timeout, args.timeout), "--import-timeout") as supervisor:
        environment = probe_without(device, frozenset(question.disabled), partial(probe_apart, supervisor))
    if sm:
        environment = suppose(with_cuda_torch(environment), sm, args.arch)
    elif args.device is None:
        environment = with_idle_gpus_noted(environment)

    requests, outcomes = [replace(request, spec=spec) for spec in question.specs], None
    if args.verify:
        environment, outcomes = verify_candidates(requests, environment, question.traits, device, args.timeout)
    decisions = tuple(decide_request(each, environment, question.traits) for each in requests)
    return Report(question, request, decisions, {"vllm": vllm.status(), "sglang": sglang.status()}, outcomes)


def _replay(args: argparse.Namespace) -> Report:
    recording = read_recording(expand_home(args.env))
    question = ask(args, recording.question)
    request = replace(question.request(args.matrix), stored_tuning=False)
    others = [replace(request, spec=spec) for spec in question.specs[1:]]
    if recording.question and recording.question.has_shape_of(question):
        request = replace(request, options=replace(request.options, tuning=recording.tuning))
    decisions = tuple(decide_request(each, recording.environment, question.traits) for each in (request, *others))
    plugins = {"vllm": recording.vllm, "sglang": recording.sglang}
    return Report(question, request, decisions, plugins, recording=recording)


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Libraries print as they load, from Python and from C. That goes to stderr, and stdout holds the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
