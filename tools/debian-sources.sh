#!/bin/sh
# Unpacks the upstream sources of Debian 12's packages into a folder, and leaves the system alone.
# They are the releases that cmake/dependencies.cmake pins, and fetches on any other system.
set -eu

mkdir -p "$1"
cd "$1"
shift
grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release || exit 0

mkdir -p apt/lists/partial apt/parts
for list in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
  grep -qs bookworm "$list" || continue
  sed -E 's/^deb /deb-src /; s/^Types:.*/Types: deb-src/' "$list" >"apt/parts/${list##*/}"
done
apt() {
  apt-get -qq -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$PWD/apt/parts" \
    -o APT::Sandbox::User=root -o Dir::State="$PWD/apt" -o Dir::Cache="$PWD/apt" "$@"
}
apt update
apt source --download-only "$@" >/dev/null
for package in "$@"; do
  mkdir -p "$package"
  tar --no-same-owner --strip-components=1 -xf "$package"_*.orig.tar.?z -C "$package"
done
rm -r apt ./*_*
