name: CI

on:
  pull_request:
  push:
    branches: [main, "release/*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container: python:3.14-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
