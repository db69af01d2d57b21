#pragma once

#include "ttrace/collector.h"
#include "ttrace/plan.h"
#include "ttrace/run.h"

namespace ttrace {

/// Overwrites a plain tensor in place, without bumping its version counter.
void overwrite(const at::Tensor& target, const at::Tensor& values);

/// A copy of a gradient with other values, or with zeros if `values` is undefined. Keeps a DTensor.
[[nodiscard]] at::Tensor with_values(const at::Tensor& gradient, const at::Tensor& values,
                                     const Unwrap& unwrap);

/// What a run changes in one step's activations. Thread-safe.
class Alterations {
 public:
  /// How a call computes, which sets the size of its jitter.
  enum class Arithmetic : std::uint8_t {
    positions,  ///< From positions alone, as a rotary table. Jittered by its own dtype's epsilon.
    plain,
    quantized,  ///< Through FP8.
  };

  Alterations(std::optional<Jitter> jitter, std::optional<Substitutes> substitutes, Unwrap unwrap)
      : jitter_(jitter), substitutes_(std::move(substitutes)), unwrap_(std::move(unwrap)) {}

  [[nodiscard]] bool jitters() const { return jitter_.has_value(); }

  /// A copy of an output with each element multiplied by 1 + u, u uniform within the dtype's
  /// epsilon, and likewise its gradient. In a run without jitter, the output itself.
  [[nodiscard]] at::Tensor jittered(const Call& call, const TensorId& id, const at::Tensor& output,
                                    Arithmetic arithmetic) const;

  /// The plan's values for a plain tensor, in its dtype and on its device, or an undefined tensor.
  [[nodiscard]] at::Tensor substitute(const Call& call, const TensorId& id,
                                      const at::Tensor& like) const;
  /// The same for a tensor of a parameter, which gets no jitter.
  [[nodiscard]] at::Tensor starting_values(const TensorId& id, const at::Tensor& like) const;

 private:
  [[nodiscard]] at::Tensor planned(const RecordView& record, const at::Tensor& like) const;

  std::optional<Jitter> jitter_;
  std::optional<Substitutes> substitutes_;
  Unwrap unwrap_;
};

/// Overwrites this rank's shard of a parameter with the plan's values, if the plan has them.
void load_weight(const Plan& plan, const std::string& name, const LocalTensor& parameter, int rank,
                 int world_size);

}  // namespace ttrace
