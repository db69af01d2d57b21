// `make sanitize` also runs these under ThreadSanitizer.
#include <sys/resource.h>

#include <array>
#include <csignal>
#include <cstring>

#include "checks.h"
#include "scratch_folder.h"
#include "ttrace/background_writer.h"
#include "ttrace/memory_sink.h"
#include "ttrace/store.h"
#include "ttrace/trace_file.h"

namespace ttrace::test {
namespace {

class Sinks : public testing::Test {
 protected:
  static constexpr int kProducers = 4;
  static constexpr std::array<std::int64_t, 8> kSizes = {
      0, 1, 100, kChecksumBlock, kChecksumBlock + 1, 700'001, kPieceBytes, (3 * kPieceBytes) + 5};

  /// Tensors of one size differ only in their last byte, so that the first block cannot tell.
  static std::vector<std::byte> values_of(std::int64_t size, int variant) {
    static const auto kPattern = [] {
      std::vector<std::uint32_t> words(2 * kPieceBytes);
      std::uint32_t next = 0;
      for (std::uint32_t& word : words) word = next++;
      return words;
    }();
    std::vector<std::byte> values(size);
    if (size == 0) return values;
    std::memcpy(values.data(), kPattern.data(), size);
    values.back() = static_cast<std::byte>(variant);
    return values;
  }

  static Record record_of(std::int64_t size, int variant) {
    return {.id = {.role = Role::weight, .path = std::to_string(variant)},
            .dtype = DType::u8,
            .shape = {size}};
  }

  static ByteSource piecewise(const std::vector<std::byte>& values) {
    return {.read = [&values](std::int64_t offset, std::span<std::byte> out) {
      std::memcpy(out.data(), values.data() + offset, out.size());
    }};
  }

  /// Each producer adds one tensor of each size that is its own, and one that all have.
  static std::vector<std::jthread> produce(Sink& sink) {
    std::vector<std::jthread> producers;
    for (int producer = 1; producer <= kProducers; ++producer) {
      producers.emplace_back([&sink, producer] {
        for (const std::int64_t size : kSizes) {
          for (const int variant : {producer, 0}) {
            auto values = values_of(size, variant);
            sink.add(record_of(size, variant),
                     producer % 2 == 0 ? ByteSource{values.data()} : piecewise(values));
          }
        }
      });
    }
    return producers;
  }
  static constexpr std::size_t kRecords = kSizes.size() * 2 * kProducers;
  static constexpr std::size_t kDistinct = 1 + ((kSizes.size() - 1) * (1 + kProducers));

  static void expect_right(const auto& record, const std::byte* values) {
    const auto expected = values_of(record.bytes(), std::stoi(record.id.path));
    EXPECT_EQ(record.checksum, values_checksum(expected));
    EXPECT_TRUE(expected.empty() || std::memcmp(values, expected.data(), expected.size()) == 0);
  }

  /// Returns the numbers of records and of places that their values have.
  [[nodiscard]] std::pair<std::size_t, std::size_t> check_file() const {
    const TraceFile file(path);
    std::set<std::int64_t> places;
    for (const auto& record : file.records()) {
      expect_right(record, file.values(record).data);
      places.insert(record.offset);
    }
    return {file.records().size(), places.size()};
  }

  static auto descriptors() {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  }

  ScratchFolder folder;
  std::filesystem::path path = folder.path() / "step0-rank0.h5";
  std::filesystem::path temporary = path.string() + ".part";
};

TEST_F(Sinks, AFileGetsEachProducersTensorsAndEqualOnesOnce) {
  BackgroundWriter writer(path, 2 * kPieceBytes);
  produce(writer);
  EXPECT_FALSE(writer.commit({}, {}));
  EXPECT_EQ(check_file(), std::pair(kRecords, kDistinct));
}

TEST_F(Sinks, AHeldStepGetsThemLikewise) {
  MemorySink sink(INT64_MAX);
  produce(sink);
  const auto step = sink.commit({.step = 7}, {{.module = "mlp"}});
  ASSERT_TRUE(step && step->records.size() == kRecords && step->values.size() == kRecords);
  for (std::size_t i = 0; i < kRecords; ++i) expect_right(step->records[i], step->values[i].get());
  EXPECT_EQ(std::set(step->values.begin(), step->values.end()).size(), kDistinct);
  EXPECT_EQ(step->header.step, 7);
  EXPECT_EQ(step->calls.at(0).module, "mlp");
}

TEST_F(Sinks, ATensorLargerThanTheCapPassesThroughThatMuchMemory) {
  BackgroundWriter writer(path, 2 * kPieceBytes);
  const auto values = values_of(8 * kPieceBytes, 0);
  std::set<const std::byte*> places;
  writer.add(record_of(std::ssize(values), 0),
             {.read = [&](std::int64_t offset, std::span<std::byte> out) {
               if (out.size() == kPieceBytes) places.insert(out.data());
               piecewise(values).read(offset, out);
             }});
  writer.commit({}, {});
  EXPECT_LE(places.size(), 2U);
  EXPECT_EQ(check_file().first, 1U);
}

TEST_F(Sinks, ASourceThatFailsHalfWaySpoilsNoOtherTensor) {
  BackgroundWriter writer(path, kPieceBytes);
  const auto values = values_of(3 * kPieceBytes, 0);
  const ByteSource failing{.read = [&](std::int64_t offset, std::span<std::byte> out) {
    if (offset > kPieceBytes) throw std::bad_alloc();
    piecewise(values).read(offset, out);
  }};
  EXPECT_THROW(writer.add(record_of(std::ssize(values), 0), failing), std::bad_alloc);
  produce(writer);
  writer.commit({}, {});
  EXPECT_EQ(check_file(), std::pair(kRecords, kDistinct));
}

TEST_F(Sinks, AFailedWriteBlocksNoProducerAndSurfacesInCommit) {
  const auto open_before = descriptors();
  BackgroundWriter writer(path, kPieceBytes);
  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small{2 * kPieceBytes, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &small), 0);
  produce(writer);
  const std::string message = refusal([&] { return writer.commit({}, {}); });
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(mentions(message, path) && mentions(message, "File too large")) << message;
  EXPECT_EQ(std::filesystem::file_size(temporary), 0U);
  EXPECT_EQ(descriptors(), open_before);
}

TEST_F(Sinks, AnAbandonedWriterLeavesOnlyAnEmptyMark) {
  const auto open_before = descriptors();
  {
    BackgroundWriter writer(path, 64 * kPieceBytes);
    produce(writer);
  }
  EXPECT_FALSE(std::filesystem::exists(path));
  EXPECT_EQ(std::filesystem::file_size(temporary), 0U);
  EXPECT_EQ(descriptors(), open_before);
}

TEST_F(Sinks, ACommitAmidTheProducersKeepsOnlyWholeTensors) {
  BackgroundWriter writer(path, kPieceBytes);
  const auto producers = produce(writer);
  writer.add(record_of(kSizes.back(), 0), {values_of(kSizes.back(), 0).data()});
  writer.commit({}, {});
  EXPECT_GE(check_file().first, 1U);
}

}  // namespace
}  // namespace ttrace::test
