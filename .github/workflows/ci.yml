name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the two environments, which take 18 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: .ci/run

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the toolchain and two copies of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: sudo apt-get update && xargs -a apt-packages.txt sudo apt-get install -y python3-venv
      - name: Build a wheel
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          . "$RUNNER_TEMP/venv/bin/activate"
          pip install torch
          scripts/wheel dist
      - run: scripts/check-install dist/*.whl
