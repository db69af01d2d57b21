#include "module_step.h"

namespace ttrace {

ModuleStep::ModuleStep(const std::vector<detail::ModuleView>& modules, Tracer& tracer)
    : tracer_(tracer) {
  for (const detail::ModuleView& module : modules) {
    const ModuleInfo info{
        .name = module.name, .type = module.type, .has_weights = !module.parameters.empty()};
    const bool first_name = infos_.try_emplace(module.address, info).second;
    for (const auto& [key, tensor] : module.parameters) {
      if (!tensor.defined()) continue;  // As the bias of a linear that has none.
      const auto [row, added] = rows_.try_emplace(tensor.unsafeGetTensorImpl(), parameters_.size());
      if (!added) {
        const TensorId& first = parameters_[row->second].id;
        facts_["alias:" + join_name(module.name, key)] = join_name(first.module, first.path);
        continue;
      }
      parameters_.push_back({.id = {.module = module.name, .path = key}, .tensor = tensor});
      auto& parameter = parameters_.back();
      if (tensor.requires_grad())
        parameter.start = tracer_.snapshot(parameter.record(Role::update), tensor);
      tracer_.add(parameter.record(Role::weight), tensor);
    }
    for (const auto& [key, tensor] : module.buffers) {
      if (first_name && tensor.defined())
        tracer_.add({.id = {.module = module.name, .role = Role::buffer, .path = key}}, tensor);
    }
  }
}

std::vector<at::Tensor> ModuleStep::call(const void* address, const NamedTensors& inputs,
                                         const std::function<NamedTensors()>& compute) {
  const auto info = infos_.find(address);
  if (info == infos_.end()) {
    throw Error("ttrace::forward got a module that is no part of the traced model", {},
                "register it with register_module, or call its forward directly");
  }
  const Tracer::Frame frame = tracer_.enter(info->second, inputs);
  NamedTensors outputs;
  try {
    outputs = compute();
  } catch (...) {
    tracer_.leave(frame, {});
    throw;
  }
  return tracer_.leave(frame, outputs);
}

void ModuleStep::record_gradient(const Parameter& parameter) {
  const at::Tensor& gradient = parameter.tensor.grad();
  if (gradient.defined()) tracer_.add(parameter.record(Role::gradient), gradient);
}

void ModuleStep::record_gradients(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& tensor : parameters) {
    const auto row = rows_.find(tensor.unsafeGetTensorImpl());
    if (row == rows_.end()) continue;
    Parameter& parameter = parameters_[row->second];
    if (!std::exchange(parameter.stepped, true)) record_gradient(parameter);
  }
}

std::map<std::string, std::string> ModuleStep::finish() {
  for (const Parameter& parameter : parameters_) {
    if (!parameter.stepped) record_gradient(parameter);
    if (!parameter.start) continue;
    if (!parameter.stepped && !tracer_.changed(*parameter.start, parameter.tensor)) continue;
    tracer_.add_update(parameter.record(Role::update), *parameter.start, parameter.tensor);
    tracer_.add(parameter.record(Role::master), parameter.tensor);
  }
  return facts_;
}

}  // namespace ttrace
