# Each stage sees the headers of the stages before it in this list, and no others.
set(earlier ttrace_thresholds)
foreach(stage types graph pair measure align translate tolerance judge checks diagnose verdict)
  ttrace_library(${stage} STATIC ${stage}/)
  target_link_libraries(ttrace_${stage} PUBLIC ${earlier} PRIVATE fmt::fmt)
  set(earlier ttrace_${stage})
endforeach()
target_link_libraries(ttrace_checks PRIVATE Eigen3::Eigen)
target_link_libraries(ttrace_diagnose PRIVATE Eigen3::Eigen)

# The file NAME.cpp in a folder of checks defines check_NAME, and needs no other mention.
file(GLOB checks CONFIGURE_DEPENDS checks/src/*/*.cpp)
list(TRANSFORM checks REPLACE ".*/(.+)[.]cpp" "TTRACE_CHECK(check_\\1)")
list(JOIN checks "\n" checks)
file(CONFIGURE OUTPUT generated/all_checks.inc CONTENT "${checks}\n")
target_include_directories(ttrace_checks PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# The drivers. What links to them sees the report's types, and no stage.
ttrace_library(compare STATIC)
target_link_libraries(ttrace_compare PUBLIC ttrace_types PRIVATE ttrace_verdict fmt::fmt)
