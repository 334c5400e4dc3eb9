#!/bin/sh
# Installs those of the Debian or Ubuntu packages named that are missing.
set -eu

if ! command -v apt-get >/dev/null; then
  echo "No apt-get here. Going on as if these were installed: $*" >&2
  exit 0
fi

missing=
for package in "$@"; do
  status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) || true
  [ "$status" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Installing:$missing"
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq

# An older release may lack a library, which CMake then fetches.
available=
for package in $missing; do
  if apt-cache show "$package" >/dev/null 2>&1; then available="$available $package"; fi
done
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $available
