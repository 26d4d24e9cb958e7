name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-latest
    env:
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # the notes need every commit and tag
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Make room for two copies of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Check the tag against the version
        run: test "$TAG" = "v$(PYTHONPATH=src python -c 'import kernelpool; print(kernelpool.__version__)')"
      - run: make dist
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if [[ $TAG == *rc* ]]; then
            .venv/bin/git-cliff --current -o notes.md
            kind=--prerelease
          else
            .venv/bin/git-cliff --current --tag-pattern '^v[0-9.]+$' -o notes.md
          fi
          gh release create "$TAG" dist/* --verify-tag --notes-file notes.md $kind
