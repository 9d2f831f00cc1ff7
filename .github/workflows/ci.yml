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
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13"]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/test

  real:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      # The last is python3. The packaging tests find the other.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    env:
      GATEWAY_ADMIN_KEY: only-for-this-job
    steps:
      - uses: actions/checkout@v4
      - run: docker compose up --build --wait
      - run: >-
          curl --fail-with-body -H "Authorization: Bearer $GATEWAY_ADMIN_KEY" 127.0.0.1:4000/v1/models
