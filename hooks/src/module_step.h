#pragma once

#include <map>

#include "ttrace/libtorch.h"
#include "ttrace/tracer.h"

namespace ttrace {

/// A LibTorch model during one traced step: its modules' names, and its parameters.
/// Calls may come from any thread; the rest is for the thread that runs the step.
class ModuleStep {
 public:
  /// Records the weights and buffers.
  ModuleStep(const std::vector<detail::ModuleView>& modules, Tracer& tracer);

  std::vector<at::Tensor> call(const void* address, const NamedTensors& inputs,
                               const std::function<NamedTensors()>& compute);
  void record_gradients(const std::vector<at::Tensor>& parameters);

  /// Records the updates, and the gradients that no optimizer has taken. Returns the facts for
  /// the file's header.
  [[nodiscard]] std::map<std::string, std::string> finish();

 private:
  struct Parameter {
    TensorId id;
    at::Tensor tensor;
    std::optional<Collector::Snapshot> start;  ///< None for a frozen one.
    bool stepped = false;

    [[nodiscard]] Record record(Role role) const {
      return {.id = {.module = id.module, .role = role, .path = id.path}};
    }
  };

  void record_gradient(const Parameter& parameter);

  Tracer& tracer_;
  std::map<const void*, ModuleInfo> infos_;
  std::vector<Parameter> parameters_;
  std::map<const void*, std::size_t> rows_;  ///< Of `parameters_`, by tensor.
  std::map<std::string, std::string> facts_;
};

}  // namespace ttrace
