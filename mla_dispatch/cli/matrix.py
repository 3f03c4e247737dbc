"""Check a capability matrix, and print what it supports."""

import argparse
import json

from rich.console import Console
from rich.table import Table

from mla_dispatch.errors import printable
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.schema import Matrix
from mla_dispatch.matrix.support import LEGEND, architectures, support_page, support_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help="a matrix (default: MLA_DISPATCH_MATRIX, else the one that ships)")
    parser.add_argument(
        "--format",
        choices=("table", "markdown", "jobs", "github"),
        default="table",
        help="a table for the terminal (default), the support page, the CI jobs' SM versions, "
        "or those as a GitHub Actions matrix",
    )


def run(args: argparse.Namespace) -> int:
    matrix = load_matrix(args.file)
    if args.format == "markdown":
        print(support_page(matrix), end="")
    elif args.format == "jobs":
        print(*architectures(matrix), sep="\n")
    elif args.format == "github":
        print(json.dumps({"sm": architectures(matrix)}))
    else:
        _print_table(matrix)
    return 0


def _print_table(matrix: Matrix) -> None:
    headings, *rows = support_rows(matrix)
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(highlight=False, markup=False, emoji=False)
    # Cells cut short would hide which rule a row is about.
    console.width = max(console.width, sum(max(map(len, column)) + 2 for column in zip(headings, *rows, strict=True)))
    console.print(table, "")
    for mark, meaning in LEGEND:
        console.print(f"{mark:<10} {meaning}", style="dim", soft_wrap=True)
