# For the CUDA build: these join environment.yml, in place of its packages of the same names.
name: cohort-cuda
channels:
  - conda-forge
dependencies:
  - libtorch 2.10.0 cuda129_mkl*
  - pytorch 2.10.0 cuda129_mkl*
  - gxx_linux-64=14  # the newest that this nvcc takes
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - nccl
  - cuda-cupti-dev  # for gpu-check's list of kernels
  # LibTorch's headers include theirs.
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
