name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # Rusticl 22 is Debian 12's. It is mounted over /usr in a user namespace, which Docker's
      # defaults forbid.
      image: debian:12
      options: --cap-add SYS_ADMIN --security-opt apparmor=unconfined --shm-size 2g
    steps:
      - name: Install what make does not
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates git make python3 tini
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install micromamba, which fetches Intel's driver
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Let root write these folders inside a user namespace
        run: chown root "$GITHUB_WORKSPACE" "$HOME"
      # The container's first process reaps no orphans. Docker's --init would, but it mounts a
      # file under /usr, and then the kernel refuses the overlay.
      - run: tini -s -- .ci/run
