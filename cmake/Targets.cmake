add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<BOOL:${TTRACE_WERROR}>:-Werror>)

# With CMAKE_UNITY_BUILD a folder is one translation unit, so its private names must all differ.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0 CACHE STRING "How many files make one unit; 0 for all")

# Makes the current folder, or the subfolder that a third argument names with its slash, the target
# ttrace_<name>. A target sees only the headers of the folders that
# it links to, so an include against the architecture does not compile.
function(ttrace_library name kind)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN}src/*.cpp)
  add_library(ttrace_${name} ${kind} ${sources})
  target_include_directories(ttrace_${name} PUBLIC ${ARGN}include PRIVATE ${ARGN}src)
  # A Highway kernel includes its own file once for each instruction set, so it must stand alone.
  foreach(source IN LISTS sources)
    file(STRINGS ${source} includes_itself REGEX "hwy/foreach_target.h")
    if(includes_itself)
      set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

# In a wheel, bin/ and lib/ lie inside the Python package.
if(SKBUILD)
  set(TTRACE_INSTALL_DIR ttrace)
else()
  set(TTRACE_INSTALL_DIR .)
endif()
