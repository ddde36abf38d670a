"""Checks to run by hand or in CI, and what the build decides before CMake starts."""
