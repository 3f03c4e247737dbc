"""One architecture's CI job: its routing and contract tests, and every kernel that it can select, cross-compiled.

Needs no GPU. Usage: python tools/check_architecture.py 120
"""

import argparse
import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

from mla_dispatch.kernels.variant import Variant
from mla_dispatch.matrix.loading import default_path, load_matrix
from mla_dispatch.matrix.schema import Matrix
from mla_dispatch.matrix.support import every_rule
from mla_dispatch.probing.supposing import CARDS, parse_architecture

ROOT = Path(__file__).parent.parent
OUR_BACKENDS = ("cuda", "triton")
TESTS = ("tests/matrix/test_routing.py", "tests/environments", "tests/contract")


def shared_memory(sm: int) -> int:
    return CARDS[sm][2]


@functools.cache
def catalog(sm: int) -> list[Variant]:
    modules = (import_module(f"mla_dispatch.kernels.{backend}.catalog") for backend in OUR_BACKENDS)
    return [variant for module in modules for variant in module.variants(sm, shared_memory(sm))]


def uncompiled_rules(matrix: Matrix, sm: int, variants: Sequence[Variant]) -> Iterator[str]:
    """Rules that claim, or ought to get, a compilation that this job would not make."""
    kernels = {variant.kernel for variant in variants}
    for _, rule in every_rule(matrix):
        ours = rule.backend in OUR_BACKENDS and rule.reaches(sm)
        if (ours or rule.checked_on(sm) == "compiled") and rule.kernel not in kernels:
            yield f"rule {rule.id} is marked {rule.checked_on(sm)} on SM{sm}, and no catalog compiles {rule.kernel}"


def compile_variant(variant: Variant, limit: int) -> tuple[bool, str]:
    label = f"{variant.kernel} {variant.name}"
    try:
        needed = variant.compile()
    except Exception as error:  # each compiler has its own types; the other variants still get their turn
        return False, f"{label}: {type(error).__name__}: {error}"
    return needed <= limit, f"{label}: {needed:,} of {limit:,} bytes of shared memory"


def _compile_entry(sm: int, position: int) -> tuple[bool, str]:
    return compile_variant(catalog(sm)[position], shared_memory(sm))


def _run_tests(sm: int) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--sm={sm}", *TESTS]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode == 0, f"routing and contract tests\n{done.stdout.rstrip()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sm", type=parse_architecture, choices=sorted(CARDS))
    parser.add_argument("--processes", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--compile-only", action="store_true", help="leave out the tests")
    args = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)  # the interpreter compiles nothing

    variants = catalog(args.sm)
    failures = list(uncompiled_rules(load_matrix(default_path()), args.sm, variants))
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        tasks = [] if args.compile_only else [pool.submit(_run_tests, args.sm)]
        tasks += [pool.submit(_compile_entry, args.sm, position) for position in range(len(variants))]
        for task in tasks:
            passed, report = task.result()
            print("ok    " if passed else "FAILED", report, flush=True)
            if not passed:
                failures.append(report.partition("\n")[0])
    print(f"SM{args.sm}: {len(variants)} kernel variants, {len(failures)} failures", *failures, sep="\n  ")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
