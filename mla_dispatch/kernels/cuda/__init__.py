"""CUDA C++ kernels, compiled at run time by NVRTC, which comes with torch. No nvcc is needed."""
