"""Other libraries' interfaces, on moefuse's kernels."""
