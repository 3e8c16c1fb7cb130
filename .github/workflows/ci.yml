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
    uses: ./.github/workflows/release.yml
