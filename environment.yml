# Everything that builds, runs, tests and lints cohort. scripts/bootstrap.py installs it.
name: cohort
channels:
  - conda-forge
dependencies:
  # Toolchain
  - gxx_linux-64=15
  - cmake>=3.26
  - ninja
  - mold
  # C++ libraries
  - libtorch 2.14.1 cpu_mkl*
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
  # Text worker
  - python=3.13
  - jinja2
  - pyyaml
  - pyarrow
  - pip  # for requirements*.txt
  - pyzmq
  - msgpack-python
  # Comparing runs
  - scipy
  - matplotlib-base
  - plotly  # for its JavaScript
  - orjson
  # Tests and benchmarks
  - gtest
  - gmock
  - benchmark
  - pytest
  - pytest-xdist
  - psutil
  - pytorch 2.14.1 cpu_mkl*
  # Linters
  - clang=22  # the built-in headers that clang-tidy needs
  - clang-tools=22
  - ruff
  - mypy
  - actionlint
