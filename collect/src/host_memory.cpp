#include "ttrace/host_memory.h"

#include <sys/mman.h>

#include <new>

namespace ttrace {

std::shared_ptr<std::byte> allocate_host(std::int64_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const auto size = static_cast<std::size_t>(bytes);
  if (size < kHugePage) return {new std::byte[size], std::default_delete<std::byte[]>()};
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  ::madvise(address, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(address), [size](std::byte* begin) { ::munmap(begin, size); }};
}

}  // namespace ttrace
