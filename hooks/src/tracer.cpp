#include "ttrace/tracer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "ttrace/background_writer.h"
#include "ttrace/error.h"
#include "ttrace/memory_sink.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

constexpr std::int64_t kMaxQueuedBytes = std::int64_t{256} << 20;

std::unique_ptr<Collector> open_collector(const Tracer::Options& options, TwinTaps& twins) {
  if (!options.run.steps.contains(options.step)) return nullptr;
  if (!options.folder) {
    return std::make_unique<Collector>(std::make_unique<MemorySink>(options.max_held_bytes),
                                       TwinOf(), options.run);
  }
  return std::make_unique<Collector>(
      std::make_unique<BackgroundWriter>(step_path(*options.folder, options.step, options.rank),
                                         kMaxQueuedBytes),
      options.run.exact ? std::bind_front(&TwinTaps::values_of, &twins) : TwinOf(), options.run);
}

}  // namespace

Tracer::Tracer(Options options)
    : options_(std::move(options)),
      collector_(open_collector(options_, twins_)),
      alterations_(options_.run.jitter,
                   options_.run.substitution == Substitution::none || !options_.folder
                       ? std::nullopt
                       : Substitutes::open(*options_.folder, options_.step, options_.rank),
                   options_.unwrap),
      state_{options_.step,       log_, collector_.get(), alterations_, options_.unwrap,
             options_.source_line},
      taps_(options_.unwrap),
      marks_(state_, options_.run.without_dropout),
      casts_(state_, options_.run.exact),
      ops_(state_, options_.run.ops) {
  const Run& run = options_.run;
  if (run.audits && run.exact && run.nudged.empty()) twins::measure_digits(options_.source_line);
}

void Tracer::observe_ops(bool on) {
  observer_.reset();
  if (!on || abandoned_) return;
  observer_.emplace([this](const OpObserver::Op& op) -> OpObserver::After {
    std::array afters = {in_flight_.before(op), casts_.before(op), marks_.before(op),
                         ops_.before(op)};
    if (std::ranges::count(afters, true, [](const auto& after) { return bool{after}; }) == 0)
      return {};
    return [afters = std::move(afters)](auto results) {
      for (const auto& after : afters) {
        if (after) after(results);
      }
    };
  });
}

/// The tensor is stored as the run made it. It is then overwritten in place, so that its other
/// consumers, such as a residual branch, get the substitute too.
void Tracer::store_activation(const Call& call, Record record, const at::Tensor& tensor) {
  const LocalTensor local = to_local(tensor, options_.unwrap);
  if (!local.layout.empty()) record.layout.clear();
  casts_.note_recorded(local.tensor);
  in_flight_.when_ready(local.tensor, [this, call, record = std::move(record), local] {
    const at::Tensor substitute = alterations_.substitute(call, record.id, local.tensor);
    // The model's inputs tell its samples apart.
    const bool given = call.parent < 0 && record.id.role == Role::input;
    collector_->add(record, local, substitute,
                    given ? Collector::Keep::whole : Collector::Keep::as_the_run_asks);
    if (substitute.defined()) overwrite(local.tensor, substitute);
  });
}

GradientTaps::Watch Tracer::watch_gradient(const Call& call, Record record) {
  GradientTaps::Watch watch;
  if (options_.run.substitution == Substitution::activations) {
    watch.substitute = [this, call, id = record.id](const at::Tensor& like) {
      return alterations_.substitute(call, id, like);
    };
  }
  watch.deliver = [this, record = std::move(record), pass = 0](
                      const LocalTensor& gradient, const at::Tensor& substitute) mutable {
    if (record.id.role == Role::output_grad) twins::note_output_gradient(record.id.module);
    Record copy = record;
    if (++pass > 1) copy.id.path += "@" + std::to_string(pass);
    if (!gradient.tensor.defined()) copy.missing = "its parts could not be added up";
    if (!gradient.layout.empty()) copy.layout.clear();
    casts_.note_recorded(gradient.tensor);
    in_flight_.when_ready(gradient.tensor,
                          [=, this] { collector_->add(copy, gradient, substitute); });
  };
  return watch;
}

Tracer::Frame Tracer::enter(const ModuleInfo& info, const NamedTensors& inputs) {
  if (abandoned_) return {.info = info};
  ops_.note_call(info.name);
  twins::set_current_module(info.name);
  Frame frame{.info = info,
              .entry = log_.enter({.module = info.name, .type = info.type, .chunk = info.chunk}),
              .uses_floats = info.has_weights};
  const Call& call = frame.entry.call;
  if (call.parent < 0 && !call.recomputed) twins_.begin_microbatch();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto& [path, tensor] = inputs[i];
    frame.uses_floats = frame.uses_floats || tensor.is_floating_point();
    if (!collector_ || !info.captured) continue;
    store_activation(call, state_.record_of(frame.entry, Role::input, path), tensor);
    if (auto edge = gradient_edge(tensor); edge.is_valid()) {
      Record record = state_.record_of(frame.entry, Role::input_grad, path);
      if (i == 0) record.layout = info.input_grad_layout;
      frame.inputs.push_back({std::move(edge), watch_gradient(call, std::move(record))});
    }
  }
  frame.first_node = next_sequence_nr();
  return frame;
}

std::vector<at::Tensor> Tracer::leave(const Frame& frame, const NamedTensors& outputs) {
  if (abandoned_) return {};
  using Arithmetic = Alterations::Arithmetic;
  auto arithmetic = frame.uses_floats ? Arithmetic::plain : Arithmetic::positions;
  for (const auto& [path, output] : outputs) casts_.note_recorded(output);
  if (alterations_.jitters() && casts_.quantizes(frame.entry.row)) {
    arithmetic = Arithmetic::quantized;
  }
  const Call& call = frame.entry.call;
  std::vector<at::Tensor> results;
  std::vector<at::Tensor> own;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& [path, original] = outputs[i];
    // An input that is returned unchanged gets no output gradient from this call.
    const bool made_here = made_since(original, frame.first_node);
    Record record = state_.record_of(frame.entry, Role::output, path);
    const at::Tensor& output =
        results.emplace_back(alterations_.jittered(call, record.id, original, arithmetic));
    if (!collector_ || !frame.info.captured) continue;
    if (i == 0) record.layout = frame.info.output_layout;
    store_activation(call, std::move(record), output);
    if (!made_here) continue;
    taps_.watch_output(
        output, frame.first_node,
        watch_gradient(call, state_.record_of(frame.entry, Role::output_grad, path)));
    own.push_back(output);
  }
  if (!frame.inputs.empty()) taps_.watch_inputs(frame.inputs, own, frame.first_node);
  log_.leave(frame.entry.row);
  if (options_.run.audits)
    twins::set_current_module(log_.current().value_or(CallLog::Entry{}).call.module);
  if (!alterations_.jitters()) results.clear();
  return results;
}

void Tracer::add_opaque_output(const Frame& frame, const std::string& path,
                               const std::string& why) {
  if (abandoned_ || !collector_ || !frame.info.captured) return;
  Record record = state_.record_of(frame.entry, Role::output, path);
  record.missing = why;
  collector_->add(std::move(record), {});
}

void Tracer::tap(const std::string& name, const at::Tensor& tensor) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c > 127; };
  if (name.empty() || !std::ranges::all_of(name, is_plain))
    throw Error("'" + name + "' cannot name a tap", {}, "use letters, digits and underscores");
  if (!tensor.defined()) throw Error("the tap '" + name + "' has no tensor", {}, "pass one");
  if (abandoned_) return;
  const auto parent = log_.current();
  const auto beside = parent ? parent : log_.last_outermost();
  const std::string module = join_name(parent ? parent->call.module : "", name);
  ops_.note_call(module);
  const auto entry =
      log_.enter({.module = module, .type = "tap", .chunk = beside ? beside->call.chunk : 0});
  if (collector_) {
    for (const Role role : {Role::input, Role::output})
      store_activation(entry.call, state_.record_of(entry, role, ""), tensor);
    if (made_since(tensor, 0)) {
      taps_.watch_output(
          tensor, 0, watch_gradient(entry.call, state_.record_of(entry, Role::output_grad, "")));
    }
  }
  log_.leave(entry.row);
}

void Tracer::add(Record record, const at::Tensor& tensor) {
  record.id.step = options_.step;
  if (record.id.role == Role::gradient) twins::set_current_module("");  // The optimizer is next.
  casts_.note_recorded(tensor);
  if (collector_) collector_->add(std::move(record), to_local(tensor, options_.unwrap));
}

void Tracer::substitute(Record record, const at::Tensor& tensor) {
  record.id.step = options_.step;
  const at::Tensor local = to_local(tensor, options_.unwrap).tensor;
  if (const at::Tensor values = alterations_.starting_values(record.id, local); values.defined())
    overwrite(local, values);
}

Collector::Snapshot Tracer::snapshot(const Record& update, const at::Tensor& tensor) {
  if (!collector_) return {};
  return collector_->snapshot(to_local(tensor, options_.unwrap).tensor, update);
}

void Tracer::forget(Collector::Snapshot snapshot) {
  if (collector_) collector_->forget(snapshot);
}

bool Tracer::changed(Collector::Snapshot before, const at::Tensor& tensor) {
  return collector_ && collector_->changed(before, to_local(tensor, options_.unwrap).tensor);
}

void Tracer::add_update(Record record, Collector::Snapshot before, const at::Tensor& after) {
  record.id.step = options_.step;
  if (collector_)
    collector_->add_update(std::move(record), before, to_local(after, options_.unwrap));
}

std::optional<HeldStep> Tracer::commit(Header header) {
  const auto release = c10::make_scope_exit([this] { abandon(); });
  if (!collector_) return std::nullopt;
  taps_.flush();
  in_flight_.flush();
  auto calls = log_.calls();
  if (calls.empty() && !abandoned_) {
    throw Error("no module of the model ran inside the traced block",
                {"step " + std::to_string(header.step) + ", rank " + std::to_string(header.rank)},
                "pass the model that the step calls, and put the whole step inside the block; "
                "code that was compiled or captured in a CUDA graph earlier skips hooks");
  }
  header.facts.merge(marks_.facts());
  header.facts.merge(casts_.facts());
  if (options_.run.exact) header.facts.merge(TwinTaps::facts());
  return collector_->commit(std::move(header), std::move(calls));
}

void Tracer::abandon() {
  abandoned_ = true;
  observer_.reset();
  if (collector_) collector_->close();
  // A forked child may have inherited locks that are held by the parent's other threads.
  if (collector_ && collector_->in_forked_child()) return;
  taps_.close();
  in_flight_.clear();
  log_.clear();
}

}  // namespace ttrace
