// As much of libcuda as Triton's launcher calls. It prints the launch of a kernel that takes two pointers and an int.
#include <stdio.h>

#include "cuda.h"

#define SUCCEEDS(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }

SUCCEEDS(cuCtxGetCurrent, CUcontext* context)
SUCCEEDS(cuCtxSetCurrent, CUcontext context)
SUCCEEDS(cuDeviceGet, CUdevice* device, int number)
SUCCEEDS(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice device)
SUCCEEDS(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
SUCCEEDS(cuGetErrorString, CUresult error, const char** text)

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr*)data = pointer;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  printf("grid %u %u threads %u attributes %u stream %zu function %zu arguments %zu %d %d\n", config->gridDimX,
         config->gridDimY, config->blockDimX, config->numAttrs, (size_t)config->hStream, (size_t)function,
         *(size_t*)arguments[0], *(int*)arguments[1], *(int*)arguments[2]);
  return CUDA_SUCCESS;
}
