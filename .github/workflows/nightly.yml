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
