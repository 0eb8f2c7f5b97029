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
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # The tests need root, Debian's packages and bubblewrap 0.11, which Ubuntu 24.04 does not have.
      image: rust:1.95-trixie
      # They make namespaces and mounts, and leave orphans for an init process to reap.
      options: --privileged --init
      # Previews mount overlays in /var/tmp and /tmp, which the container's own overlay file system cannot hold.
      volumes:
        - /var/tmp
        - /tmp
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # Ubuntu's kernel restricts the user namespaces of ordinary users, and some tests run the sandbox as one.
      - name: Allow user namespaces
        run: echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: rustup component add clippy rustfmt
      - run: .ci/run
