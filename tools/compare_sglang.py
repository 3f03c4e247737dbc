"""Compares the installed SGLang with and without the plugin: logprobs and, with --speed on one GPU, times.

    python tools/compare_sglang.py deepseek-v3.2 --heads 16 --speed

`comparison.py` has the method. The exit status is 1 unless the logprobs agree.
"""

import sys

from comparison import main

if __name__ == "__main__":
    sys.exit(main(__doc__, "sglang_side", "MLA_DISPATCH_SGLANG"))
