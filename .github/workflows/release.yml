# Builds and checks the files of a release. For a tag it attaches them to a draft, which a
# maintainer then publishes.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    outputs:
      torches: ${{ steps.versions.outputs.torches }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Build the wheels and the sdist
        run: scripts/wheel
      - name: List the versions of torch to train with
        id: versions
        run: |
          source scripts/setup.sh
          torches=$(jq -cn '$ARGS.positional' --args "$PLUGGABLE_TORCH" "${SHIM_TORCHES[@]}")
          echo "torches=$torches" >>"$GITHUB_OUTPUT"
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: test -f "dist/tessalloc-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  train-without-a-compiler:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch: ${{ fromJSON(needs.build.outputs.torches) }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - env:
          TORCH: ${{ matrix.torch }}
          PIP_NO_CACHE_DIR: "1"
        run: TESSALLOC_WHEEL=$(echo "$PWD"/dist/*manylinux*.whl) scripts/test-wheel "$TORCH"

  install-from-the-sdist:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: pip install tessalloc-*.tar.gz && tessalloc --version

  draft:
    if: github.ref_type == 'tag'
    needs: [train-without-a-compiler, install-from-the-sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
