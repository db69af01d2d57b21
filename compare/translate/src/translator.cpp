#include "translate/translator.h"

#include <algorithm>

#include "activations/activations.h"
#include "decoding.h"

namespace ttrace {
namespace {

/// Whether each run has a weight that the other lacks, or has only transposed.
bool names_differ(const Weights& weights) {
  const auto lacks = [](const RunGraph& run) {
    return [&](const Tensor* weight) {
      const Tensor* same = run.find(weight->id);
      const Shape& shape = weight->shard_shape();
      return same == nullptr || (shape.size() == 2 && shape[0] != shape[1] &&
                                 same->shard_shape() == Shape{shape[1], shape[0]});
    };
  };
  return std::ranges::any_of(weights.ours, lacks(weights.candidate)) &&
         std::ranges::any_of(weights.theirs, lacks(weights.reference));
}

/// No conversions if the candidate is no port, or if too few of its values are the reference's.
Translation map_weights(const Correspondence& runs, Executor& executor) {
  const Weights weights(runs.reference, runs.candidate, runs.rules);
  auto conversions = conversions_by_rule(runs.rules, weights.shapes);
  const std::size_t by_rule = conversions.size();
  if (runs.reference.has_sketches() || runs.candidate.has_sketches() ||
      (by_rule == 0 && !names_differ(weights)))
    return {};
  for (const Conversion& conversion : conversions) {
    if (Weights::find(weights.theirs, conversion.name) != nullptr) continue;
    throw Error("the rules file converts a weight that the candidate lacks", {conversion.name},
                "under `weights`, write the candidate's name first; `ttrace show` lists the names");
  }
  pair_matrices_by_value(weights, conversions);
  if (by_rule == 0 &&
      2 * std::ssize(conversions) < std::ranges::count_if(weights.theirs, is_matrix))
    return {};

  std::optional<std::string> first_wrong;
  Translation translation = agree_across_layers(weights, conversions, by_rule, [&] {
    if (!first_wrong) {
      pair_the_rest(weights, conversions);
      first_wrong =
          translate_activations(runs, weights, weights.shapes, conversions, executor).first_wrong;
    }
    return *first_wrong;
  });
  pair_the_rest(weights, translation.conversions);
  std::map<std::string, std::uint32_t> order;
  for (const Tensor* weight : weights.theirs) order[parameter_name(weight->id)] = weight->index;
  std::ranges::sort(translation.conversions, {},
                    [&](const Conversion& c) { return order[c.name]; });
  return translation;
}

}  // namespace

Correspondence Translator::translate_port(Correspondence runs, Executor& executor) {
  if (!port_) {
    port_ = map_weights(runs, executor);
    if (port_->is_port()) shapes_ = weight_shapes(runs.reference);
  }
  if (!port_->is_port()) return runs;
  const Weights weights(runs.reference, runs.candidate, runs.rules);
  auto tensors = translate_parameters(weights, shapes_, port_->conversions);
  if (runs.samples.complete()) {
    std::ranges::move(
        translate_activations(runs, weights, shapes_, port_->conversions, executor).tensors,
        std::back_inserter(tensors));
  }
  RunGraph port = std::move(runs.candidate)
                      .rebuilt(runs.reference.calls(), std::move(tensors), runs.reference.step());
  Correspondence translated =
      pair_runs(std::move(runs.reference), std::move(port), runs.rules, std::move(runs.samples));
  // What is not paired by now is not to be paired by its place.
  translated.list_items.clear();
  for (const Tensor* tensor : translated.reference.tensors())
    translated.partners[tensor->index] = translated.candidate.find(tensor->id);
  translated.translation = *port_;
  return translated;
}

Correspondence Translator::translate(Correspondence runs, Executor& executor) {
  const int offset = runs.reference.step() - runs.candidate.step();
  std::optional<Correspondence> now(std::move(runs));
  if (offset != 0) {
    auto calls = now->candidate.calls();
    auto tensors = now->candidate.all_tensors();
    RunGraph shifted = std::move(now->candidate)
                           .rebuilt(std::move(calls), std::move(tensors), now->reference.step());
    now.emplace(pair_runs(std::move(now->reference), std::move(shifted), now->rules));
  }
  auto joined = executor.held() == nullptr ? join_decoding(*now) : std::nullopt;
  const bool decodes = joined.has_value();
  if (decodes) now.emplace(std::move(*joined));
  // In the live check, no process has all the values.
  if (executor.held() == nullptr) now.emplace(translate_port(std::move(*now), executor));
  now->translation.decodes = decodes;
  now->translation.step_offset = offset;
  return std::move(*now);
}

}  // namespace ttrace
