#include "ttrace/row_difference.h"

#include <algorithm>
#include <cmath>

namespace ttrace {
namespace {

double value_at(Values values, std::int64_t index) {
  double value = 0;
  widen(values.at(index), {&value, 1});
  return value;
}

double sum_at(std::span<const Addend> addends, std::int64_t index) {
  double sum = 0;
  for (const auto& [values, weight] : addends) sum += weight * value_at(values, index);
  return sum;
}

RunTotal within_row(const Operands& operands, std::int64_t r_index, std::int64_t c_index,
                    std::int64_t size) {
  const auto& [reference, candidate, guides, format] = operands;
  if (reference.size() == 1 && candidate.size() == 1 && reference[0].weight == 1 &&
      guides.empty() && !format) {
    return {difference(reference[0].values.at(r_index), candidate[0].values.at(c_index), size,
                       candidate[0].weight),
            size};
  }
  RunTotal total;
  for (std::int64_t i = 0; i < size; ++i) {
    const double r = round_to(format.value_or(DType::f64), sum_at(reference, r_index + i));
    const double c = sum_at(candidate, c_index + i);
    const auto agrees = [&](const GuidePair& guide) {
      const double ours = value_at(guide.reference, r_index + i);
      const double theirs = guide.scale * value_at(guide.candidate, c_index + i);
      return std::abs(theirs - ours) <= guide.agreement * std::abs(ours);
    };
    if (std::isfinite(c) && !std::ranges::all_of(guides, agrees)) continue;
    total.sums += difference({&r, 1}, {&c, 1});
    ++total.count;
  }
  return total;
}

}  // namespace

RunTotal add_row_differences(const Operands& operands, const RowRun& run, std::span<Sums> rows) {
  RunTotal total;
  std::size_t row = 0;
  for (std::int64_t at = 0; at < run.size; ++row) {
    const auto size = std::min(run.size - at, run.row_length - (row == 0 ? run.column : 0));
    const RunTotal part = within_row(operands, run.reference + at, run.candidate + at, size);
    rows[row] += part.sums;
    total.sums += part.sums;
    total.count += part.count;
    at += size;
  }
  return total;
}

bool all_finite(Values values, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    if (!std::isfinite(value_at(values, i))) return false;
  }
  return true;
}

bool fits_format(Values values, std::int64_t count, DType format) {
  for (std::int64_t i = 0; i < count; ++i) {
    const double value = value_at(values, i);
    if (round_to(format, value) != value) return false;
  }
  return true;
}

}  // namespace ttrace
