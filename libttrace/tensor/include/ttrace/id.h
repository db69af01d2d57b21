#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ttrace {

/// What a tensor is to its module. The first four belong to a call, the others to a step.
enum class Role : std::uint8_t {
  input,
  output,
  output_grad,
  input_grad,  ///< This call's contribution only, without the input's other consumers'.
  weight,      ///< A parameter as the forward pass used it.
  buffer,
  gradient,  ///< A parameter's gradient as handed to the optimizer.
  grad_norm,
  state,   ///< The optimizer's state after its step. The path is "<parameter>.<key>".
  update,  ///< What the step added to the optimizer's copy of the parameter.
  master,  ///< That copy after the step.
  // Checks read these two. They are not among the tensors that a report lists.
  start_state,  ///< The optimizer's state before its step, if no earlier step has it.
  final_value,  ///< A parameter or buffer as the block left it.
};

[[nodiscard]] std::string_view to_string(Role role);
[[nodiscard]] std::optional<Role> parse_role(std::string_view name);
[[nodiscard]] constexpr bool is_activation(Role role) { return role <= Role::input_grad; }
[[nodiscard]] constexpr bool is_backward(Role role) {
  return role == Role::output_grad || role == Role::input_grad;
}

/// Names one whole tensor of a run, however it is spread over ranks and microbatches.
struct TensorId {
  int step = 0;
  std::string module;  ///< In the unwrapped, unsharded model; empty for the root.
  int call = 0;        ///< Counts the module's calls within a microbatch.
  Role role = Role::input;
  std::string path;  ///< The argument, the place in the result, or the parameter's own name.
  bool recomputed = false;

  friend auto operator<=>(const TensorId&, const TensorId&) = default;
};

/// Pseudo-modules: ops that are recorded like calls, as children of the module that ran them.
inline constexpr std::string_view kTopkModule = "<topk>";
inline constexpr std::string_view kDropoutModule = "<dropout>";
/// The input of a dropout that ttrace has turned off.
inline constexpr std::string_view kDropoutOffModule = "<dropout off>";
inline constexpr std::string_view kRandomModule =
    "<random>";  ///< Other RNG use; no values are stored.
inline constexpr std::string_view kOpModule = "<op>";
inline constexpr std::string_view kBackwardOpModule = "<backward op>";

[[nodiscard]] inline bool is_op(std::string_view call) {
  return call.ends_with(kOpModule) || call.ends_with(kBackwardOpModule);
}
[[nodiscard]] inline bool is_pseudo_module(std::string_view call) {
  return call.ends_with(kTopkModule) || call.ends_with(kDropoutModule) ||
         call.ends_with(kDropoutOffModule) || call.ends_with(kRandomModule);
}

/// Joins the parts of a dotted name, either of which may be empty.
[[nodiscard]] std::string join_name(std::string_view parent, std::string_view child);

/// The id without its step, as users read and match it: "mlp.fc1:input(x)", "mlp.fc1.bias:update".
[[nodiscard]] std::string to_string(const TensorId& id);

/// Shell-style matching of a whole name. `*` matches dots too.
[[nodiscard]] bool matches(const std::string& pattern, const std::string& name);

/// Whether the pattern matches the dotted name or one of its ancestors.
[[nodiscard]] bool covers(const std::string& pattern, std::string name);

}  // namespace ttrace
