// Prints the speed of the difference kernel on one thread, and its ratio to a plain read of the
// same memory. Usage: ttrace_bench_kernel [MiB for each tensor [part of a case's name]]
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "ttrace/row_difference.h"

namespace ttrace {
namespace {

constexpr std::size_t kPattern = 12288;  // Tensors repeat this many values. Most rows divide it.
constexpr int kRounds = 5;

struct Case {
  std::string name;
  DType reference = DType::bf16;
  DType candidate = DType::bf16;
  std::int64_t row = 768;
  std::int64_t call = 0;  ///< Elements for each call; 0 for all.
  double magnitude = 1;
  double noise = 0.01;
  double scale = 1;
  bool causal = false;  ///< Masks the end of each row.
  std::size_t addends = 1;
  std::size_t moments = 0;
  bool rounds = false;
};

std::vector<std::byte> encode(const std::vector<double>& numbers, DType dtype) {
  if (size_of(dtype) > 1 || !is_floating(dtype)) return narrow(numbers, dtype);
  // FP8's bits are the upper ones of FP16, for E4M3 of a number that is 256 times as small.
  std::vector<std::byte> bytes;
  for (const double number : numbers) {
    const double half = std::abs(round_to(dtype, number)) / (dtype == DType::e4m3 ? 256 : 1);
    const auto pair = narrow({&half, 1}, DType::f16);
    const std::byte bits = dtype == DType::e4m3 ? pair[1] << 1U | pair[0] >> 7U : pair[1];
    bytes.push_back(number < 0 ? bits | std::byte{0x80} : bits);
  }
  return bytes;
}

/// The memory of one case's tensors. It is kept between cases, since page faults are slow.
class Tensors {
 public:
  explicit Tensors(std::size_t bytes) : bytes_(bytes) {}

  void start(const Case& c) {
    used_.clear();
    const std::size_t widest = std::max(size_of(c.reference), size_of(c.candidate));
    count_ = std::max<std::size_t>(bytes_ / widest / kPattern, 1) * kPattern;
  }

  Values add(const Case& c, DType dtype, double noise) {
    std::mt19937 random(1);
    std::normal_distribution<double> normal;
    std::vector<double> numbers(kPattern);
    for (std::size_t i = 0; i < kPattern; ++i) {
      const double exact = c.magnitude * normal(random);
      numbers[i] = exact * (1 + (noise * normal(random)));
      if (dtype == DType::boolean) numbers[i] = exact > 0 ? 1 : 0;
      if (c.causal && i % c.row > i * c.row / kPattern) numbers[i] = -largest(dtype);
    }
    const auto pattern = encode(numbers, dtype);
    if (pool_.size() == used_.size()) pool_.emplace_back(std::max(bytes_, 8 * kPattern));
    const std::span memory(pool_[used_.size()].data(), count_ * size_of(dtype));
    for (std::size_t at = 0; at < memory.size(); at += pattern.size()) {
      std::memcpy(&memory[at], pattern.data(), pattern.size());
    }
    used_.push_back(memory);
    return {memory.data(), dtype};
  }

  [[nodiscard]] std::int64_t count() const { return static_cast<std::int64_t>(count_); }
  [[nodiscard]] const std::vector<std::span<std::byte>>& used() const { return used_; }

 private:
  std::size_t bytes_;
  std::size_t count_ = 0;
  std::vector<std::vector<std::byte>> pool_;
  std::vector<std::span<std::byte>> used_;
};

/// The least that brings the tensors into the cache side by side: one byte of each cache line.
void read(const Tensors& tensors) {
  constexpr std::size_t kStep = 256;
  const auto count = static_cast<std::size_t>(tensors.count());
  std::vector<std::pair<const std::byte*, std::size_t>> streams;
  for (const auto memory : tensors.used())
    streams.emplace_back(memory.data(), memory.size() / count * kStep);
  for (std::size_t at = 0; at < count; at += kStep) {
    for (auto& [next, bytes] : streams) {
      for (const std::byte* end = next + bytes; next != end; next += 64) {
        __builtin_prefetch(next + 2048);
        [[maybe_unused]] const std::byte first = *static_cast<const volatile std::byte*>(next);
      }
    }
  }
}

double cpu_seconds(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void report(const std::string& name, const Tensors& tensors, const std::function<void()>& work) {
  double ours = HUGE_VAL;
  double plain = HUGE_VAL;
  for (int round = 0; round < kRounds; ++round) {
    plain = std::min(plain, cpu_seconds([&] { read(tensors); }));
    ours = std::min(ours, cpu_seconds(work));
  }
  double gigabytes = 0;
  for (const auto memory : tensors.used()) gigabytes += static_cast<double>(memory.size()) / 1e9;
  std::printf("%-44s %7.1f %7.1f %6.2f\n", name.c_str(), gigabytes / ours, gigabytes / plain,
              plain / ours);
}

void run(const Case& c, Tensors& tensors) {
  tensors.start(c);
  const std::array reference = {Addend{tensors.add(c, c.reference, 0)}};
  std::vector<Addend> candidate;
  for (std::size_t k = 0; k < c.addends; ++k) {
    candidate.push_back(
        {tensors.add(c, c.candidate, c.noise), c.scale / static_cast<double>(c.addends)});
  }
  std::vector<MomentPair> moments;
  for (std::size_t k = 0; k < c.moments; ++k) {
    moments.push_back(
        {tensors.add(c, c.reference, 0), tensors.add(c, c.candidate, c.noise), 1, c.noise});
  }
  Operands operands{reference, candidate, moments};
  if (c.rounds) operands.round_reference = c.candidate;
  // As many rows as `compare` keeps for a vector, used over and over if the tensor has more.
  std::vector<Sums> rows(1 << 16);
  const std::int64_t lap = std::min(tensors.count(), std::ssize(rows) * c.row);
  const std::int64_t call = c.call > 0 ? c.call : lap;
  report(c.name, tensors, [&] {
    std::size_t row = 0;
    std::int64_t column = 0;
    for (std::int64_t at = 0; at < tensors.count(); at += call) {
      const RowRun part{at, at, std::min(call, tensors.count() - at), c.row, column};
      add_row_differences(operands, part, std::span(rows).subspan(row));
      if (call >= c.row) continue;
      column += call;
      if (column < c.row) continue;
      column = 0;
      if (++row == rows.size()) row = 0;
    }
  });
}

std::vector<Case> cases() {
  using enum DType;
  std::vector<Case> all;
  const auto pair = [&](DType r, DType c) {
    all.push_back({std::string(to_string(r)) + " against " + std::string(to_string(c)), r, c});
  };
  constexpr std::array kFloating = {f64, f32, bf16, f16, e4m3, e5m2};
  for (std::size_t r = 0; r < kFloating.size(); ++r) {
    for (std::size_t c = r; c < kFloating.size(); ++c) pair(kFloating.at(r), kFloating.at(c));
  }
  for (const DType dtype : {i64, i32, i16, i8, u8, boolean}) pair(dtype, dtype);
  pair(i64, i32);
  for (const DType dtype : {bf16, f32}) {
    const auto add = [&](Case c) {
      c.name = std::string(to_string(dtype)) + ", " + c.name;
      c.candidate = dtype;
      c.reference = c.rounds ? f32 : dtype;
      all.push_back(c);
    };
    for (const int row : {1, 64, 197, 4096})
      add({.name = "rows of " + std::to_string(row), .row = row});
    add({.name = "calls of half a row of 768", .call = 384});
    add({.name = "calls of half a row of 128", .row = 128, .call = 64});
    add({.name = "equal", .noise = 0});
    add({.name = "zeros", .magnitude = 0});
    add({.name = "at 1e-25", .magnitude = 1e-25});
    add({.name = "at 1e25", .magnitude = 1e25});
    add({.name = "masked", .causal = true});
    add({.name = "scaled", .scale = 1.0 / 3});
    add({.name = "a sum of 4", .addends = 4});
    add({.name = "2 pairs of moments", .moments = 2});
    if (dtype != f32) add({.name = "against rounded float32", .rounds = true});
  }
  return all;
}

void run_scans(Tensors& tensors, const std::string& wanted) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::e4m3}) {
    const Case c{.reference = dtype, .candidate = dtype};
    tensors.start(c);
    const Values values = tensors.add(c, dtype, 0);
    const auto scan = [&](const std::string& verb, const std::function<void()>& work) {
      const std::string name = verb + " " + std::string(to_string(dtype));
      if (name.find(wanted) != std::string::npos) report(name, tensors, work);
    };
    std::vector<double> wide(1024);
    scan("widen", [&] {
      for (std::int64_t at = 0; at < tensors.count(); at += std::ssize(wide))
        widen(values.at(at), wide);
    });
    scan("all_finite", [&] { (void)all_finite(values, tensors.count()); });
    if (dtype != DType::f32) continue;
    // Values that all fit, so that the scan does not end early.
    const auto memory = tensors.used().front();
    for (std::size_t at = 0; at < memory.size(); at += 4) memory[at] = memory[at + 1] = {};
    scan("is_representable", [&] { (void)is_representable(values, tensors.count(), DType::bf16); });
  }
}

}  // namespace
}  // namespace ttrace

int main(int argc, char** argv) {
  const long mebibytes = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 128;
  if (mebibytes <= 0 || argc > 3) {
    std::fprintf(stderr, "usage: %s [MiB for each tensor [part of a case's name]]\n", argv[0]);
    return 2;
  }
  const std::string wanted = argc > 2 ? argv[2] : "";
  ttrace::Tensors tensors(static_cast<std::size_t>(mebibytes) << 20U);
  std::printf("%-44s %7s %7s %6s\n", "case", "GB/s", "read", "ratio");
  for (const ttrace::Case& c : ttrace::cases()) {
    if (c.name.find(wanted) != std::string::npos) ttrace::run(c, tensors);
  }
  ttrace::run_scans(tensors, wanted);
}
