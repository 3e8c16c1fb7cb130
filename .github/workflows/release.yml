name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.15.0", "2.16.0"]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the toolchain and two copies of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: sudo apt-get update && xargs -a apt-packages.txt sudo apt-get install -y python3-venv
      - name: Build
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          . "$RUNNER_TEMP/venv/bin/activate"
          pip install torch==${{ matrix.torch }}
          scripts/wheel dist
      - run: scripts/check-install dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-torch${{ matrix.torch }}
          path: dist/*.whl
