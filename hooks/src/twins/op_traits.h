#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

namespace ttrace::twins {

/// What an op does with its arguments, as far as twins are concerned.
struct OpTraits {
  enum class Kind : std::uint8_t {
    computes,
    allocates,     ///< Its result, or its first argument, gets memory with no values in it.
    draws,         ///< Random numbers. Those are drawn in the job's dtype, and then widened.
    lifts,         ///< It hands a tensor that was built outside the dispatcher to it.
    marks,         ///< It tells the allocator something that holds for the twin too.
    communicates,  ///< A collective, a send or a receive.
  };

  enum class Use : std::uint8_t {
    read,
    updated,
    overwritten,
    shape_only,
    real,   ///< Kernels take it in FP32 whatever the other dtypes are.
    dtype,  ///< It names the dtype of a result.
    non_blocking,
  };

  std::string name;  ///< With its namespace, and without its overload.
  Kind kind = Kind::computes;
  std::vector<Use> uses;  ///< One for each argument.
  bool has_new_results = false;
  bool is_pointwise = false;
  /// Floating-point arguments of one dtype give that dtype, with strides that do not depend on it.
  bool keeps_dtype = false;
  /// It moves values, and so gives them no more digits than they had.
  bool copies = false;
  bool rescales = false;  ///< It counts as a copy if its second operand is one number.
  /// Where a factory has its `dtype`, which `layout` and `device` follow.
  std::optional<std::size_t> options;
  /// Where a fused op has its dropout rate. With a rate of 0 it draws nothing.
  std::optional<std::size_t> dropout_rate;
};

/// Nothing for an op that twins need not see: a view, a question about shapes, or an op that only
/// calls others. The last kind includes all custom ops.
[[nodiscard]] std::optional<OpTraits> traits_of(const c10::OperatorHandle& op);

}  // namespace ttrace::twins
