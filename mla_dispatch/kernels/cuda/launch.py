"""Loads a compiled kernel on a device, and launches it on torch's current stream."""

import ctypes
import functools
import threading
from typing import Any

from cuda.bindings import driver

from mla_dispatch.errors import MLADispatchError
from mla_dispatch.kernels.cuda.build import Program, Target, cached_cubin
from mla_dispatch.kernels.cuda.layout import Layout
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.environment import Gpu
from mla_dispatch.streams import raw_stream

FIRST_SM = 90  # with clusters, and with launches that overlap the one before
RESERVED_SHARED_BYTES = 1024  # of an SM, for each block
Attribute = driver.CUfunction_attribute
SUCCESS = driver.CUresult.CUDA_SUCCESS


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != SUCCESS:
        raise MLADispatchError(f"the CUDA driver answered {result[0].name} to one of our CUDA kernels")
    return result[-1]


def _configuration(program: Program, cluster: int, sm: int) -> Any:
    shape, overlap = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = cluster, 1, 1
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1  # each kernel waits before it relies on global memory
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = program.threads, 1, 1
    config.sharedMemBytes = program.shared_bytes
    if sm >= FIRST_SM:
        config.attrs, config.numAttrs = [shape, overlap], 2
    return config


class _Call(threading.local):
    """What a launch fills in. Each thread has its own, since the driver call releases the GIL."""

    def __init__(self, program: Program, argument_bytes: int, sm: int) -> None:
        sizes = range(1, program.largest_cluster + 1) if sm >= FIRST_SM else [1]
        self.configurations = {cluster: _configuration(program, cluster, sm) for cluster in sizes}
        self.arguments = ctypes.create_string_buffer(argument_bytes)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.arguments))
        self.parameters = ctypes.addressof(self._pointers)


class Kernel:
    """Call it with the number of clusters, the blocks in each, and the program's arguments by name."""

    def __init__(self, program: Program, gpu: Gpu, device: int) -> None:
        self._device = device
        self._layout = Layout(program.arguments)
        self._call = _Call(program, self._layout.packing.size, gpu.sm)
        cubin = cached_cubin(program, Target(gpu.sm, gpu.real_sm))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            self._module = _checked(driver.cuModuleLoadData(cubin))
            self._function = _checked(driver.cuModuleGetFunction(self._module, program.kernel.encode()))
            self._set(Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, program.shared_bytes)
            if gpu.routed_from:
                self._limit_shared_memory(gpu.shared_memory + RESERVED_SHARED_BYTES)
            if gpu.sm >= FIRST_SM:
                self._set(Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
                self.resident_clusters = {size: self._count_resident(size) for size in self._call.configurations}
            else:
                blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    self._function, program.threads, program.shared_bytes
                )
                self.resident_clusters = {1: _checked(blocks) * gpu.sm_count}
        finally:
            driver.cuCtxPopCurrent()

    def __call__(self, clusters: int, cluster: int = 1, /, **arguments: float) -> None:
        call, layout = self._call, self._layout
        layout.packing.pack_into(call.arguments, 0, *layout.fields(**arguments))
        config = call.configurations[cluster]
        config.gridDimX = clusters * cluster
        config.hStream = raw_stream(self._device)
        result = driver.cuLaunchKernelEx(config, self._function, call.parameters, 0)
        if result[0] != SUCCESS:
            if int(_checked(driver.cuCtxGetCurrent())) == 0:  # a new thread, on which torch has launched nothing
                _checked(driver.cuCtxSetCurrent(self._context))
                result = driver.cuLaunchKernelEx(config, self._function, call.parameters, 0)
            _checked(result)

    def _set(self, attribute: Any, value: int) -> None:
        _checked(driver.cuFuncSetAttribute(self._function, attribute, value))

    def _limit_shared_memory(self, per_sm: int) -> None:
        """So that an SM holds only as many blocks as one of the GPU that this one stands in for."""
        real = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        percent = 100 * per_sm // _checked(driver.cuDeviceGetAttribute(real, self._device))
        self._set(Attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, min(percent, 100))

    def _count_resident(self, cluster: int) -> int:
        """How many clusters of this size run at once. 0 where the GPU, or this slice of it, has none so large."""
        status, count = driver.cuOccupancyMaxActiveClusters(self._function, self._call.configurations[cluster])
        return int(count) if status == SUCCESS else 0


_load = functools.cache(Kernel)


def load(program: Program, binding: Binding) -> Kernel:
    assert binding.gpu is not None
    return _load(program, binding.gpu, binding.device.index)
