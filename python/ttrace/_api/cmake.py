"""Tells CMake where the C++ package is."""


def cmake_prefix_path() -> str:
    """The folder to put into `CMAKE_PREFIX_PATH`, so that `find_package(ttrace)` succeeds."""
    from ttrace._build import installed

    return str(installed("lib/cmake").parents[1])
