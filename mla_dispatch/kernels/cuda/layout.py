"""The host's side of a kernel's `Arguments`: `name:type` for each field, in order."""

import struct
from collections import namedtuple
from typing import Any

CODES = {"pointer": "P", "i64": "q", "u64": "Q", "i32": "i", "u32": "I", "f32": "f"}


class Layout:
    def __init__(self, arguments: str) -> None:
        names, types = zip(*(field.split(":") for field in arguments.split()), strict=True)
        self._codes = "".join(CODES[name] for name in types)
        self.fields: Any = namedtuple("Arguments", names)  # type: ignore[misc]
        self.packing = struct.Struct(f"{self._codes}0P")

    def checks(self, kernel: str) -> str:
        """C++ that compiles only if the kernel's fields have the same names, offsets and types."""
        lines = ['#include "common/layout.cuh"']
        for number, (name, code) in enumerate(zip(self.fields._fields, self._codes, strict=True)):
            offset = struct.calcsize(f"{self._codes[:number]}0{code}")
            lines.append(f"HOST_FIELD({name}, {offset}, '{code}')")
        return "\n".join(["", *lines, f"HOST_KERNEL({kernel}, {', '.join(self.fields._fields)})", ""])
