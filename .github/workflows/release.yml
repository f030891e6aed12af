name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

jobs:
  check:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          # The go command finds the version among the tags.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          check-latest: true
          cache: false
      - run: make release
      - name: Publish, if the files bear the tag's version
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          ls "dist/sublet_${GITHUB_REF_NAME#v}_amd64.deb"
          early=false
          [[ $GITHUB_REF_NAME != *-* ]] || early=true
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes --prerelease="$early"
