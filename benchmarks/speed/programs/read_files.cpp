// Reads files and does nothing with them: the floor under the time of any comparison.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kPiece = 8 << 20;
constexpr std::size_t kBuffer = 256 << 10;  // It stays in the cache.
constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kAhead = 2048;

struct Piece {
  int descriptor;
  std::size_t offset;
  std::size_t size;
};

void require(bool done, const char* what) {
  if (done) return;
  std::perror(what);
  std::_Exit(2);
}

void copy(const Piece& piece, std::vector<char>& buffer) {
  for (std::size_t done = 0; done < piece.size;) {
    const auto count = ::pread(piece.descriptor, buffer.data(),
                               std::min(buffer.size(), piece.size - done), piece.offset + done);
    require(count > 0, "read");
    done += count;
  }
}

/// One load brings in a whole cache line.
void touch(const Piece& piece) {
  void* start = ::mmap(nullptr, piece.size, PROT_READ, MAP_SHARED | MAP_POPULATE, piece.descriptor,
                       piece.offset);
  require(start != MAP_FAILED, "mmap");
  const auto* bytes = static_cast<const volatile char*>(start);
  for (std::size_t at = 0; at < piece.size; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + std::min(at + kAhead, piece.size));
    [[maybe_unused]] const char first = bytes[at];
  }
  ::munmap(start, piece.size);
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view way = count > 3 ? arguments[1] : "";
  const long threads = count > 3 ? std::strtol(arguments[2], nullptr, 10) : 0;
  if ((way != "read" && way != "mmap") || threads < 1) {
    std::fputs("usage: ttrace_read read|mmap THREADS FILE...\n", stderr);
    return 2;
  }
  std::vector<Piece> pieces;
  for (int i = 3; i < count; ++i) {
    const int descriptor = ::open(arguments[i], O_RDONLY);
    require(descriptor >= 0, arguments[i]);
    const std::size_t size = std::filesystem::file_size(arguments[i]);
    for (std::size_t offset = 0; offset < size; offset += kPiece)
      pieces.push_back({descriptor, offset, std::min(kPiece, size - offset)});
  }
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> readers;
  for (long i = 0; i < threads; ++i) {
    readers.emplace_back([&] {
      std::vector<char> buffer(kBuffer);
      for (std::size_t at = next++; at < pieces.size(); at = next++)
        way == "read" ? copy(pieces[at], buffer) : touch(pieces[at]);
    });
  }
}
