#include <cstddef>

#include "targets.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ttrace::fuzz::TTRACE_FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
