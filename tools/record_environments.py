"""Probes sets of the vendors' real wheels, and records each in tests/environments/.

Run tools/fetch_vendors.py --all first. Use a CPU build of torch, so that the records are the same everywhere.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.contract.releases import LIBRARY_SETS, RECORDS, probe_beside, site_of


def main() -> None:
    for name, releases in LIBRARY_SETS.items():
        environment = probe_beside([site_of(release) for release in releases])
        (RECORDS / f"{name}.json").write_text(environment.to_json() + "\n")
        print(f"recorded {name}")


if __name__ == "__main__":
    main()
