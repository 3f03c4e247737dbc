"""Imports a vendor's package with an object of ours in place of its compiled extension."""

import functools
import importlib
import sys
import types
from unittest import mock

import torch


class Extension:
    """Whatever a subclass does not define exists, so that the import succeeds, and fails when it is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(side_effect=AssertionError(f"the stand-in has no {name}"))

    def init(self, *paths):
        pass

    shutdown = set_mlopart_callbacks = init


class Namespace:
    """An extension as torch.ops shows it: each op is callable, and so is its `default` overload."""

    def __init__(self, extension):
        self._extension = extension

    def __getattr__(self, name):
        op = functools.partial(getattr(self._extension, name))
        op.default = op
        return op


def import_with(module, extension, namespaces):
    for namespace in namespaces:
        setattr(torch.ops, namespace, Namespace(extension))
    sys.modules["vllm._flashmla_C"] = types.ModuleType("vllm._flashmla_C")
    with (
        mock.patch("torch.ops.load_library"),
        mock.patch("tvm_ffi.load_module", return_value=extension),
        mock.patch.dict("os.environ", CUDA_HOME="/no/cuda"),
    ):
        return importlib.import_module(module)
