# Publishes the wheels on PyPI and both images on GitHub's registry, from a tag such as v0.2.0.
# docs/development.md says what to set up first.
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the packages' version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml

  wheels:
    needs: version
    runs-on: ubuntu-24.04
    # PyTorch's wheels need the same glibc.
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      matrix:
        python: [cp311, cp312, cp313, cp314]
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
    steps:
      - uses: actions/checkout@v5
      - run: make wheel
      - name: Serve a photo from the wheel
        run: |
          "$PYTHON" -m pip config --user set global.extra-index-url https://download.pytorch.org/whl/cpu
          make package-check ARGS=wheel
      - name: Keep one copy of what is the same for every Python
        if: matrix.python != 'cp311'
        run: rm dist/*.tar.gz dist/roiserve_client-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist/
          if-no-files-found: error

  images:
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        kind: [cpu, cuda]
    env:
      KIND: ${{ matrix.kind }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for CUDA
        if: matrix.kind == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - run: docker build --file "deploy/Dockerfile.$KIND" --tag roiserve .
      - name: Push, as VERSION-KIND and as KIND
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          for tag in "${GITHUB_REF_NAME#v}-$KIND" "$KIND"; do
            docker tag roiserve "ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
            docker push "ghcr.io/${GITHUB_REPOSITORY,,}:$tag"
          done

  # Last, since PyPI never takes the same version twice.
  pypi:
    needs: [wheels, images]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # for trusted publishing, which needs no stored token
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
