"""Compares the installed vLLM with and without the plugin: logprobs and, with --speed on one GPU, times.

    python tools/compare_vllm.py deepseek-v3.2 --heads 16 --speed

A preset has one rank's attention at its real widths, dense MLPs and random weights. Any other model is a checkpoint,
or with --random-weights a folder that holds a config.json. The exit status is 1 unless the logprobs agree.
"""

import sys

from comparison import main

if __name__ == "__main__":
    sys.exit(main(__doc__, "vllm_side", "MLA_DISPATCH_VLLM"))
