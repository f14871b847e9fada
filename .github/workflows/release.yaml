name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag is the package's and the chart's version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" pyproject.toml
          grep -Fx "version: $version" charts/paceline/Chart.yaml
          echo "VERSION=$version" >> "$GITHUB_ENV"
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
      - name: Make room for PyTorch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /usr/local/.ghcup
      - name: Build everything
        run: |
          docker build --target control-plane --tag "$IMAGE:$VERSION" .
          docker build --target train --tag "$IMAGE-train:$VERSION" .
          yq --inplace '.image.repository = strenv(IMAGE) | .image.tag = strenv(VERSION)' charts/paceline/values.yaml
          make dist
      - name: Publish
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker push "$IMAGE:$VERSION"
          docker push "$IMAGE-train:$VERSION"
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
