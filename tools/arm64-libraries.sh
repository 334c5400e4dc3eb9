#!/bin/sh
# Unpacks Debian's arm64 builds of the packages named into a folder, and leaves the system alone.
set -eu

mkdir -p "$1/apt/lists/partial"
cd "$1"
shift
apt() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root \
    -o Dir::State="$PWD/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD/apt" "$@"
}
apt update
apt download "$@"
for package in *.deb; do dpkg-deb --extract "$package" .; done
rm -r apt ./*.deb
