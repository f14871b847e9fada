name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Every tier of tests, with kind as the lab.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      LAB_BACKEND: kind
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for five nodes that each hold PyTorch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /usr/local/.ghcup
      - name: Prepare the kernel for kind
        run: |
          sudo modprobe ifb numifbs=0
          sudo sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=524288
      - run: .ci/run
        env:
          # Set this repository variable to PyTorch's CPU index: the default build is several GB.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
