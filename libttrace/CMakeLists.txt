# The parts make one shared library, because the code that is built for the user's torch links to it
# after installation.
add_library(ttrace_core SHARED)
set_target_properties(ttrace_core PROPERTIES OUTPUT_NAME ttrace)
foreach(part tensor kernels store parallel)
  add_subdirectory(${part})
  target_link_libraries(ttrace_core PRIVATE ttrace_${part})
  target_include_directories(ttrace_core PUBLIC ${part}/include)
endforeach()
