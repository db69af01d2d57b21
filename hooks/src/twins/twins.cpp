// Puts twins into the dispatcher, at the key `BackendSelect`. Every op passes that key on every
// thread, after autograd, autocast and tensor subclasses such as DTensor have had their turn.
#include <pthread.h>

#include "twins/twin_call.h"

namespace ttrace::twins {
namespace {

/// Null until `start`, and in a forked child. Never freed, since ops may run as the process exits.
std::atomic<TwinStore*> active_store = nullptr;

class TwinKernel : public c10::OperatorKernel {
 public:
  explicit TwinKernel(OpTraits traits) : traits_(std::move(traits)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const auto first = stack->end() - std::ssize(traits_.uses);
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    // This kernel has replaced the one that picks a factory's backend.
    if (traits_.options) {
      const auto options = first + static_cast<std::ptrdiff_t>(*traits_.options);
      keys = keys | c10::DispatchKeySet(c10::computeDispatchKey(
                        options[0].toOptional<at::ScalarType>(),
                        options[1].toOptional<at::Layout>(), options[2].toOptional<at::Device>()));
    }
    TwinStore* store = active_store;
    if (store == nullptr || RealOpsGuard::is_active() ||
        keys.has_backend(c10::BackendComponent::MetaBit))
      return op.redispatchBoxed(keys, stack);

    TwinCall call{
        *store, traits_, op, keys, {std::move_iterator(first), std::move_iterator(stack->end())}};
    stack->erase(first, stack->end());
    const bool communicates = traits_.kind == OpTraits::Kind::communicates;
    for (c10::IValue& result : (communicates ? run_collective : run_op)(std::move(call)))
      stack->push_back(std::move(result));
  }

 private:
  OpTraits traits_;
};

/// The dispatcher warns when a factory's kernel is replaced.
struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void register_kernels() {
  static auto* const handles = new std::vector<c10::RegistrationHandleRAII>();
  NoWarnings no_warnings;
  const c10::WarningUtils::WarningHandlerGuard quiet(&no_warnings);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    auto traits = op ? traits_of(*op) : std::nullopt;
    if (!traits) continue;
    handles->push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::BackendSelect,
        c10::KernelFunction::makeFromBoxedKernel(
            c10::BoxedKernel::makeFromFunctor(std::make_unique<TwinKernel>(std::move(*traits)))),
        std::nullopt, nullptr, "ttrace's twins"));
  }
}

}  // namespace

void start(SourceLine source_line) {
  static std::once_flag started;
  std::call_once(started, [&] {
    register_kernels();
    ::pthread_atfork(nullptr, nullptr, [] { active_store = nullptr; });
    active_store = new TwinStore(std::move(source_line));
  });
}

void set_inside_step(bool inside) {
  const RealOpsGuard real_ops;
  if (TwinStore* store = active_store) store->set_inside_step(inside);
}

void outside_step(const std::function<void()>& work) {
  const c10::impl::ExcludeDispatchKeyGuard outside(TwinStore::kOutsideStep);
  work();
}

ExactValues values_of(const at::Tensor& tensor) {
  TwinStore* store = active_store;
  if (store == nullptr || !is_narrow(tensor)) return {tensor};
  const RealOpsGuard real_ops;
  std::ignore = store->target(tensor);
  const auto [digits, lineage] = store->roundings(tensor);
  return {store->read(tensor, ""),
          {.real = value_dtype(tensor), .digits = digits, .lineage = lineage}};
}

at::Tensor from_numbers(const std::function<at::Tensor()>& make,
                        const std::function<at::Tensor()>& make_in_float64) {
  TwinStore* store = active_store;
  if (store == nullptr || !store->is_inside_step()) return make();
  at::Tensor real;
  {
    const c10::impl::ExcludeDispatchKeyGuard without_twins(RealOpsGuard::kFlag);
    real = make();
  }
  if (!is_narrow(real) || real.is_complex() || !real.storage().resizable()) return real;
  const at::Tensor wide = make_in_float64();
  const RealOpsGuard real_ops;
  const at::Tensor twin = store->target(real);
  store->round_back(real, twin.copy_(wide));
  return real;
}

void note_export(const at::Tensor& tensor, Leak::Kind kind) {
  TwinStore* store = active_store;
  if (store == nullptr || !is_dense(tensor) || !store->has_twin(tensor)) return;
  const RealOpsGuard real_ops;
  if (is_narrow(tensor)) {
    const at::Tensor wide = store->read(tensor, "");
    if (wide.equal(tensor.to(wide.scalar_type()))) return;
  }
  store->add_leak({kind, store->twinned_dtype(tensor)});
}

void note_address_taken(const at::Tensor& tensor) {
  TwinStore* store = active_store;
  if (store == nullptr || !store->is_inside_step() || !is_narrow(tensor)) return;
  const RealOpsGuard real_ops;
  if (tensor.storage().resizable()) std::ignore = store->target(tensor);
  std::ignore = store->read(tensor, "");  // It finishes the collectives that are done.
  store->set_origin(tensor);
}

std::vector<Leak> leaks() {
  const TwinStore* store = active_store;
  return store != nullptr ? store->leaks() : std::vector<Leak>();
}

DType take_leaked_precision() {
  TwinStore* store = active_store;
  return store != nullptr ? store->take_leaked_precision() : DType::f64;
}

}  // namespace ttrace::twins
