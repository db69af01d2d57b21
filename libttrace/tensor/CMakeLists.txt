ttrace_library(tensor OBJECT)
target_link_libraries(ttrace_tensor PRIVATE fmt::fmt)
