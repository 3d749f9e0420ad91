name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.tiers }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        tiers: [lint quick servers, e2e]
    env:
      DRIVER: kind
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for torch and the images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Check that kind can run, so that the tests are not skipped
        if: matrix.tiers == 'e2e'
        run: e2e/cluster/cluster.sh which
      - run: make test
        env:
          TIERS: ${{ matrix.tiers }}
