"""Prints the shell exports that make uv look for packages where pip does. Variables that are already set win."""

import ast
import os
import shlex
import subprocess
import sys

# pip's option -> uv's variable, and what separates its values there
VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "constraint": ("UV_CONSTRAINT", " "),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "proxy": ("ALL_PROXY", None),
    "cert": ("SSL_CERT_FILE", None),
}
SECTIONS = ("global", "install", ":env:")  # the last wins


def uv_settings(pip_listing):
    configured = dict(line.split("=", 1) for line in pip_listing.splitlines())
    # Like pip, take the best version of any index, and trust the machine's certificates.
    settings = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "1"}
    for section in SECTIONS:
        for option, (variable, separator) in VARIABLES.items():
            if value := ast.literal_eval(configured.get(f"{section}.{option}", "''")):
                settings[variable] = separator.join(value.split()) if separator else value
    return settings


if __name__ == "__main__":
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    for variable, value in uv_settings(listing).items():
        if variable not in os.environ:
            print(f"export {variable}={shlex.quote(value)}")
