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
      - uses: actions/checkout@v7
      - run: .ci/run
