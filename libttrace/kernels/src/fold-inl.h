// Sums a row for its sketch, in double precision. Included once per instruction set.
#if defined(TTRACE_FOLD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TTRACE_FOLD_INL_H
#undef TTRACE_FOLD_INL_H
#else
#define TTRACE_FOLD_INL_H
#endif

#include "ttrace/sketch.h"
#include "widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ttrace::HWY_NAMESPACE {
namespace {

/// Adds `size` values, a multiple of the fold's length. Those at or below `mask` count as zero.
template <DType kType>
void fold_vectors(const std::byte* data, std::size_t size, double weight, double mask,
                  double* columns, FoldedRun& run) {
  constexpr std::size_t kVectors = kFoldLength / kDoubleLanes;
  const Doubles tag;
  const auto weights = hn::Set(tag, weight);
  const auto masks = hn::Set(tag, mask);
  hn::Vec<Doubles> folds[kVectors];
  hn::Vec<Doubles> squares[kVectors];
  for (std::size_t v = 0; v < kVectors; ++v) folds[v] = squares[v] = hn::Zero(tag);
  for (std::size_t first = 0; first < size; first += kFoldLength) {
    hwy::Prefetch(data + (first * kSize<kType>)+kPrefetchBytes);
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kVectors; ++v) {
      const std::size_t at = first + (v * kDoubleLanes);
      const auto stored = load_doubles<kType>(data + (at * kSize<kType>));
      const auto value = hn::IfThenZeroElse(hn::Le(stored, masks), hn::Mul(stored, weights));
      folds[v] = hn::Add(folds[v], value);
      squares[v] = hn::MulAdd(value, value, squares[v]);
      hn::StoreU(hn::Add(hn::LoadU(tag, columns + at), value), tag, columns + at);
    }
  }
  for (std::size_t v = 0; v < kVectors; ++v) {
    double* sums = run.fold.data() + (v * kDoubleLanes);
    hn::StoreU(hn::Add(hn::LoadU(tag, sums), folds[v]), tag, sums);
    run.squares += lane_sum(tag, squares[v]);
  }
}

/// Null for the dtypes that are widened first.
inline decltype(&fold_vectors<DType::f64>) fold_function(DType dtype) {
  switch (dtype) {
    case DType::f64: return fold_vectors<DType::f64>;
    case DType::f32: return fold_vectors<DType::f32>;
    case DType::f16: return fold_vectors<DType::f16>;
    case DType::bf16: return fold_vectors<DType::bf16>;
    case DType::i8: return fold_vectors<DType::i8>;
    default: return nullptr;
  }
}

inline FoldedRun fold_run(Values values, FoldOptions options, std::span<double> columns) {
  const double mask = options.has_masks ? mask_limit(values.dtype) : kNaN;
  FoldedRun run;
  const auto direct = fold_function(values.dtype);
  std::size_t done = direct != nullptr ? columns.size() / kFoldLength * kFoldLength : 0;
  if (direct != nullptr) direct(values.data, done, options.weight, mask, columns.data(), run);
  for (; done < columns.size(); done += kFoldLength) {
    const std::size_t size = std::min<std::size_t>(kFoldLength, columns.size() - done);
    Fold wide = {};
    Fold sums = {};
    widen_into(values, static_cast<std::int64_t>(done), size, {}, wide.data());
    fold_vectors<DType::f64>(reinterpret_cast<const std::byte*>(wide.data()), kFoldLength,
                             options.weight, mask, sums.data(), run);
    for (std::size_t i = 0; i < size; ++i) columns[done + i] += sums[i];
  }
  return run;
}

}  // namespace
}  // namespace ttrace::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
