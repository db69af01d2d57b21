# A project of its own, which builds against an installed ttrace. docs/reference/cpp.md has the commands.
cmake_minimum_required(VERSION 3.22)
project(tensor_parallel_mlp LANGUAGES CXX)

find_package(ttrace REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)

add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE ttrace::ttrace MPI::MPI_CXX)
