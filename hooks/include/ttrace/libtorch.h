// The tracing API for LibTorch programs. docs/reference/cpp.md is its manual.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ttrace/error.h"

namespace ttrace {

/// What the templates below need. Not for direct use.
namespace detail {

using Tensors = std::vector<std::pair<std::string, at::Tensor>>;

struct ModuleView {
  const void* address = nullptr;
  std::string name;
  std::string type;
  Tensors parameters;
  Tensors buffers;
};

[[nodiscard]] bool is_tracing();
/// Returns replacements for the tensors that `compute` gave, or none.
std::vector<at::Tensor> call_module(const void* address, const Tensors& inputs,
                                    const std::function<Tensors()>& compute);
void record_gradients(const std::vector<at::Tensor>& parameters);

/// Looks through a module holder or a pointer.
auto& module_of(auto& module) {
  if constexpr (requires { *module; }) {
    return *module;
  } else {
    return module;
  }
}

ModuleView view_of(const auto& module, std::string name) {
  return {dynamic_cast<const void*>(&module), std::move(name), module.name(),
          module.named_parameters(/*recurse=*/false).pairs(),
          module.named_buffers(/*recurse=*/false).pairs()};
}

/// Calls `visit(path, tensor)` for a tensor, and for those in optionals, tuples and vectors.
template <typename Value>
void visit_tensors(Value& value, const std::string& path, const auto& visit) {
  using Plain = std::remove_cv_t<Value>;
  [[maybe_unused]] int index = 0;
  [[maybe_unused]] const auto next = [&](auto& item) {
    visit_tensors(item, (path.empty() ? path : path + ".") + std::to_string(index++), visit);
  };
  if constexpr (std::is_same_v<Plain, at::Tensor>) {
    if (value.defined()) visit(path, value);
  } else if constexpr (std::is_same_v<Plain, std::optional<at::Tensor>>) {
    if (value) visit_tensors(*value, path, visit);
  } else if constexpr (std::is_same_v<Plain, std::vector<at::Tensor>>) {
    for (auto& item : value) next(item);
  } else if constexpr (requires { std::tuple_size<Plain>::value; }) {
    std::apply([&](auto&... items) { (next(items), ...); }, value);
  }
}

Tensors tensors_of(const auto& value) {
  Tensors found;
  visit_tensors(value, "", [&](const std::string& path, const at::Tensor& tensor) {
    found.emplace_back(path, tensor);
  });
  return found;
}

}  // namespace detail

/// One rank's part in the run that `ttrace record` or `ttrace check` names in TTRACE_DIR.
/// Without that variable, tracing is off and everything here only forwards.
///
/// A process traces one step at a time. All failures throw `Error`.
class Session {
 public:
  /// A run that ttrace alters ends inside `trace`, before it can save a checkpoint. Then
  /// `before_exit` is the last code to run: under MPI it must call `MPI_Finalize`.
  explicit Session(int rank = 0, int world_size = 1, std::function<void()> before_exit = {});
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Runs one training step of a `torch::nn::Module`, or of a holder of or pointer to one.
  void trace(const auto& model, const std::function<void()>& step) {
    if (!state_) return step();
    const auto& root = detail::module_of(model);
    std::vector<detail::ModuleView> modules = {detail::view_of(root, "")};
    for (const auto& item : root.named_modules("", /*include_self=*/false))
      modules.push_back(detail::view_of(*item.value(), item.key()));
    trace_modules(modules, step);
  }

 private:
  struct State;

  void trace_modules(const std::vector<detail::ModuleView>& modules,
                     const std::function<void()>& step);

  std::unique_ptr<State> state_;
};

/// Calls a module's `forward`, and records the tensors that go in and out, and their gradients.
/// LibTorch's modules have no hooks, so only the calls that go through here are seen.
template <typename Module, typename... Arguments>
auto forward(Module&& module, Arguments&&... arguments) {
  auto& self = detail::module_of(module);
  const auto call = [&] { return self.forward(std::forward<Arguments>(arguments)...); };
  if (!detail::is_tracing()) return call();
  std::optional<decltype(call())> result;
  const auto replacements = detail::call_module(
      dynamic_cast<const void*>(&self), detail::tensors_of(std::tie(arguments...)),
      [&] { return detail::tensors_of(result.emplace(call())); });
  auto next = replacements.begin();
  detail::visit_tensors(*result, "", [&](const std::string& /*path*/, at::Tensor& tensor) {
    if (next != replacements.end()) tensor = *next++;
  });
  return std::move(*result);
}

/// Records the gradients that a `torch::optim::Optimizer` is handed, and calls its `step`.
void optimizer_step(auto& optimizer) {
  for (const auto& group : optimizer.param_groups()) detail::record_gradients(group.params());
  optimizer.step();
}

/// Records a tensor that is no module's input or output, and its gradient. Returns that tensor.
at::Tensor tap(const std::string& name, const at::Tensor& tensor);

}  // namespace ttrace
