"""One architecture's CI job: its routing and contract tests, and every kernel that it can select, cross-compiled.

Needs no GPU. Usage: python tools/check_architecture.py 120
"""

import argparse
import functools
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mla_dispatch.kernels import catalog
from mla_dispatch.kernels.cuda import build
from mla_dispatch.matrix.loading import default_path, load_matrix
from mla_dispatch.matrix.schema import Matrix
from mla_dispatch.matrix.support import every_rule
from mla_dispatch.probing.cards import CARDS, parse_architecture
from mla_dispatch.probing.environment import Gpu

ROOT = Path(__file__).parent.parent
TESTS = ("tests/matrix/test_routing.py", "tests/environments", "tests/contract")
# An architecture -> one that selects the same variants, in no more shared memory. --brief leaves most of them to it.
ELDERS = {80: 86, 89: 120, 103: 100, 121: 120}


def card(sm: int) -> Gpu:
    name, sm_count, shared_memory = CARDS[sm]
    return Gpu(name=name, sm=sm, sm_count=sm_count, shared_memory=shared_memory)


@functools.cache
def programs(sm: int) -> list[tuple[str, Any]]:
    return list(dict.fromkeys((kernel, variant.program) for kernel, variant in catalog.variants(card(sm))))


def brief_programs(sm: int) -> list[tuple[str, Any]]:
    """The first variant of each kernel, and those that the elder does not compile."""
    covered = programs(ELDERS[sm]) if sm in ELDERS else []
    firsts = dict(reversed(programs(sm))).items()
    return [entry for entry in programs(sm) if entry in firsts or entry not in covered]


def uncompiled_rules(matrix: Matrix, sm: int, kernels: Collection[str]) -> Iterator[str]:
    """Rules that claim, or ought to get, a compilation that this job would not make."""
    for _, rule in every_rule(matrix):
        ours = rule.backend in catalog.OUR_BACKENDS and rule in matrix.listed(sm)
        if (ours or rule.checked_on(sm) == "compiled") and rule.kernel not in kernels:
            yield f"rule {rule.id} is marked {rule.checked_on(sm)} on SM{sm}, and no catalog compiles {rule.kernel}"


def compile_cuda(program: build.Program, sm: int) -> tuple[int, int]:
    """The bytes of shared memory, which the kernel asserts to be enough, and those of spilled registers."""
    log = build.compile_afresh(program, build.Target(sm, sm)).log.decode()
    return program.shared_bytes, max(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def compile_triton(program: Any, sm: int) -> tuple[int, int]:
    from mla_dispatch.kernels.triton.launch import compile_program

    return int(compile_program(program, sm).metadata.shared), 0


def check_program(kernel: str, program: Any, gpu: Gpu) -> tuple[bool, str]:
    label, compile_for = f"{kernel} {program.name}", compile_cuda if kernel.startswith("cuda.") else compile_triton
    try:
        needed, spilled = compile_for(program, gpu.sm)
    except Exception as error:  # each compiler has its own types; the other variants still get their turn
        return False, f"{label}: {type(error).__name__}: {error}"
    if spilled > getattr(program, "harmless_spill_bytes", 0):
        return False, f"{label}: spills {spilled} bytes of registers"
    return needed <= gpu.shared_memory, f"{label}: {needed:,} of {gpu.shared_memory:,} bytes of shared memory"


def _compile_entry(sm: int, position: int) -> tuple[bool, str]:
    return check_program(*programs(sm)[position], card(sm))


def _run_tests(sm: int) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--sm={sm}", *TESTS]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode == 0, f"routing and contract tests\n{done.stdout.rstrip()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sm", type=parse_architecture, choices=sorted(CARDS))
    parser.add_argument("--processes", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--compile-only", action="store_true", help="leave out the tests")
    parser.add_argument("--kernel", default="", help="only the kernels whose name starts so, such as cuda.attend")
    parser.add_argument("--brief", action="store_true", help="leave out what a like architecture's job compiles")
    args = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)  # the interpreter compiles nothing

    variants = programs(args.sm)
    failures = list(uncompiled_rules(load_matrix(default_path()), args.sm, {kernel for kernel, _ in variants}))
    chosen = brief_programs(args.sm) if args.brief else variants
    wanted = [variants.index(entry) for entry in chosen if entry[0].startswith(args.kernel)]
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("fork")) as pool:  # torch is imported once
        tasks = [] if args.compile_only else [pool.submit(_run_tests, args.sm)]
        tasks += [pool.submit(_compile_entry, args.sm, position) for position in wanted]
        for task in tasks:
            passed, report = task.result()
            print("ok    " if passed else "FAILED", report, flush=True)
            if not passed:
                failures.append(report.partition("\n")[0])
    print(f"SM{args.sm}: {len(wanted)} kernel variants, {len(failures)} failures", *failures, sep="\n  ")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
