# Defines ttrace_torch from the torch that Python has. find_package(Torch) is of no use here: on a
# CUDA build it wants the CUDA toolkit, which this code does not need.
if(NOT TTRACE_TORCH)
  return()
endif()
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
set(status 1)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/ttrace/_build/torch_install.py
    OUTPUT_VARIABLE answer RESULT_VARIABLE status ERROR_QUIET OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
if(NOT status EQUAL 0)
  if(NOT TTRACE_TORCH STREQUAL "AUTO")
    message(FATAL_ERROR "TTRACE_TORCH is on, but '${Python_EXECUTABLE}' lacks a supported torch "
                        "or Python's headers")
  endif()
  message(STATUS "No supported torch here: the capture code will be built when it is first used")
  return()
endif()
string(JSON torch_root GET "${answer}" root)
string(JSON TTRACE_TORCH_TAG GET "${answer}" tag)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)

add_library(ttrace_torch INTERFACE)
target_include_directories(ttrace_torch SYSTEM INTERFACE
  ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
# Some of torch's classes have members that exist only without NDEBUG.
target_compile_definitions(ttrace_torch INTERFACE NDEBUG)
target_link_libraries(ttrace_torch INTERFACE
  ${torch_root}/lib/libc10.so ${torch_root}/lib/libtorch_cpu.so)
