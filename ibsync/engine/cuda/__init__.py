"""CUDA kernels. They ship as source, which CuPy compiles for the GPU at hand."""
