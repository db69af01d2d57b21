#pragma once

#include "twins/op_traits.h"
#include "twins/twin_store.h"

namespace ttrace::twins {

/// A real tensor that an op writes, and the twin that the op gets in its place.
struct Written {
  at::Tensor real;
  at::Tensor wide;
};

/// One call of an op, on its way from the dispatcher to a backend.
struct TwinCall {
  TwinStore& store;
  const OpTraits& traits;
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;  ///< Those that lead to the backend.
  torch::jit::Stack arguments;
  std::vector<Written> written;  ///< Filled by `wide_arguments`.

  /// Calls the backend's kernel, and returns its results.
  [[nodiscard]] torch::jit::Stack run(torch::jit::Stack with) const {
    op.redispatchBoxed(keys, &with);
    return with;
  }
  [[nodiscard]] std::vector<at::Tensor> tensors(std::initializer_list<OpTraits::Use> uses) const;
  /// The arguments with twins in place of their tensors.
  [[nodiscard]] torch::jit::Stack wide_arguments();
  /// The coarsest of the tensors that it reads.
  [[nodiscard]] DType lineage() const;
  /// A result with the real tensors in place of those in `written`.
  [[nodiscard]] c10::IValue with_real_tensors(const c10::IValue& result) const;
};

/// The same value with `replace(tensor)` for each of its tensors, those in lists included.
[[nodiscard]] c10::IValue map_tensors(const c10::IValue& value,
                                      c10::function_ref<at::Tensor(const at::Tensor&)> replace);

// These two run the op on twins, and return what the job is to get.
[[nodiscard]] torch::jit::Stack run_op(TwinCall call);
[[nodiscard]] torch::jit::Stack run_collective(TwinCall call);

}  // namespace ttrace::twins
