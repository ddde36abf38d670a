"""What the build decides before CMake starts. None of it is installed."""
