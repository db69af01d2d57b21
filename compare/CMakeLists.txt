ttrace_library(compare STATIC)
target_link_libraries(ttrace_compare PUBLIC ttrace_thresholds PRIVATE Eigen3::Eigen fmt::fmt Threads::Threads)
