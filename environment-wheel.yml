# What scripts/wheel builds with. For a PyTorch with CUDA it adds the toolkit of that version.
name: cohort-wheel
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14  # the newest that CUDA 12's nvcc takes; auditwheel must know its symbols too
  - sysroot_linux-64=2.28  # the glibc of PyTorch's own wheels
  - cmake>=3.26
  - ninja
  # C++ libraries
  - zeromq=4.3
  - cppzmq
  - msgpack-cxx
  - fmt
  - spdlog>=1.12  # earlier ones hold a copy of fmt
  - yaml-cpp
  - nlohmann_json
  - cli11
  - libhwy
  - xxhash
  # Packing
  - auditwheel>=6.4
  - patchelf
  - wheel
