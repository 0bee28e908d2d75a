name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 45
    steps:
      - run: apt-get -qq update && apt-get -qq install --no-install-recommends git ca-certificates curl bzip2
      - uses: actions/checkout@v4
      # scripts/setup fetches NVRTC and the CUDA headers with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: git config --global --add safe.directory "$PWD" && .ci/run
