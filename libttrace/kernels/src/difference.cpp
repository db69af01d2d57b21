#include "ttrace/difference.h"

#include "ttrace/row_difference.h"

// Highway compiles this file once for each instruction set and picks one at run time. Each set adds
// seconds to the build, and the kernel keeps vectors in structs, which SVE and RISC-V do not allow.
// Better sets have lower bits, so the differences also cover those that later releases add.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1) | (HWY_SVE - (1LL << 15)) | HWY_SVE | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "difference.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "double_path-inl.h"
#include "float_path-inl.h"
#include "fold-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

/// Shorter rows are quicker to widen many at a time.
constexpr std::int64_t kMinFloatRow = 16;

RunTotal add_rows(const Operands& operands, const RowRun& run, Sums* row) {
  if (operands.reference.size() > 1 || operands.candidate.size() > 1 || !operands.moments.empty() ||
      operands.round_reference || operands.fill_limit || run.row_length < kMinFloatRow) {
    return add_rows_in_double(operands, run, row);
  }
  FloatPath floats(operands.reference.front(), operands.candidate.front(), is_plain_pair(operands));
  if (!floats.usable()) return add_rows_in_double(operands, run, row);

  Sums total;
  std::int64_t row_end = run.row_length - run.column;
  for (std::int64_t at = 0; at < run.size; row_end += run.row_length, ++row) {
    Sums sums;
    for (const std::int64_t end = std::min(row_end, run.size); at < end;) {
      // The last block absorbs a remainder that would not fill a vector.
      const std::int64_t size = end - at < kFloatBlock + kMinFloatRow ? end - at : kFloatBlock;
      const RowRun block{run.reference + at, run.candidate + at, size, size};
      if (!floats.add(block.reference, block.candidate, static_cast<std::size_t>(size), sums)) {
        Sums exact;
        add_rows_in_double(operands, RowRun(block), &exact);
        sums += exact;
      }
      at += size;
    }
    *row += sums;
    total += sums;
  }
  return {total, run.size};
}

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ttrace {
namespace {

HWY_EXPORT(add_rows);
HWY_EXPORT(sum_doubles);
HWY_EXPORT(widen_values);
HWY_EXPORT(values_are_finite);
HWY_EXPORT(values_fit);
HWY_EXPORT(fold_run);

}  // namespace

RunTotal add_row_differences(const Operands& operands, const RowRun& run, std::span<Sums> rows) {
  return HWY_DYNAMIC_DISPATCH(add_rows)(operands, run, rows.data());
}

Sums difference(Values reference, Values candidate, std::int64_t count, double scale) {
  const Addend left{reference};
  const Addend right{candidate, scale};
  Sums sums;
  add_row_differences({{&left, 1}, {&right, 1}}, {.size = count, .row_length = count}, {&sums, 1});
  return sums;
}

Sums difference(std::span<const double> reference, std::span<const double> candidate) {
  return HWY_DYNAMIC_DISPATCH(sum_doubles)(reference.data(), candidate.data(), reference.size());
}

void widen(Values values, std::span<double> out) {
  HWY_DYNAMIC_DISPATCH(widen_values)(values, out);
}

bool all_finite(Values values, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(values_are_finite)(values, count);
}

FoldedRun fold_values(Values values, FoldOptions options, std::span<double> columns) {
  return HWY_DYNAMIC_DISPATCH(fold_run)(values, options, columns);
}

bool is_representable(Values values, std::int64_t count, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(values_fit)(values, count, dtype);
}

}  // namespace ttrace
#endif
