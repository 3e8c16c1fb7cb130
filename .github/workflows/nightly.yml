name: Nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  all-tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the environment and the quickstart's checkpoints
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: scripts/test --all

  null-driver:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA environment
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: COHORT_BUILD=cuda scripts/test --all -m cuda_build

  gpu-check-rehearsal:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for two copies of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: python3 -m venv "$RUNNER_TEMP/venv"
      - name: Build the bundle for a rented machine's packages, and rehearse it
        run: |
          . "$RUNNER_TEMP/venv/bin/activate"
          pip install torch==2.11.0 'transformers==5.17.*' 'cuda-toolkit[nvcc,cccl,crt,nvvm]==13.0.*'
          CUDACXX=$(echo "$VIRTUAL_ENV"/lib/*/site-packages/nvidia/cu13/bin/nvcc) scripts/gpu-check --bundle gpu-bundle
          gpu-bundle/run --rehearse
