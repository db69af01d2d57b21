# Installs what code outside this build needs: `find_package(ttrace)` for LibTorch programs, and the
# capture code's sources, which that package and ttrace._build compile for any other torch.
if(SKBUILD)
  set(TTRACE_NATIVE_DIR native)
else()
  set(TTRACE_NATIVE_DIR share/ttrace/native)
endif()
set(native ${TTRACE_INSTALL_DIR}/${TTRACE_NATIVE_DIR})
foreach(folder libttrace/tensor libttrace/kernels libttrace/store libttrace/parallel collect hooks)
  install(DIRECTORY ${folder}/include/ DESTINATION ${native}/include)
endforeach()
foreach(folder collect hooks)
  install(DIRECTORY ${folder}/src/ DESTINATION ${native}/src/${folder})
endforeach()
if(SKBUILD)
  install(FILES python/src/capture.cpp python/src/paths.h python/src/translate.h
          DESTINATION ${native}/src/python)
endif()
if(TARGET ttrace_torch)
  install(TARGETS ttrace_hooks ttrace_collect
          DESTINATION ${TTRACE_INSTALL_DIR}/lib/${TTRACE_TORCH_TAG})
endif()

include(CMakePackageConfigHelpers)
configure_file(cmake/ttraceConfig.cmake.in ttraceConfig.cmake @ONLY)
write_basic_package_version_file(ttraceConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ttraceConfig.cmake
              ${PROJECT_BINARY_DIR}/ttraceConfigVersion.cmake python/ttrace/_build/torch_install.py
        DESTINATION ${TTRACE_INSTALL_DIR}/lib/cmake/ttrace)
