#include "culprit.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "explain.h"
#include "ttrace/trace.h"
#include "wording.h"

namespace ttrace {
namespace {

using State = Outcome::State;

/// A module whose weights the framework has cut promises to reduce what it hands on. An expert
/// leaves that to its dispatcher.
bool broke_its_promise(const Step& step, const Outcome& origin) {
  const auto declares_cut = [&](const Tensor* tensor) {
    return tensor->id.role == Role::weight && tensor->id.module == origin.id().module &&
           std::ranges::any_of(tensor->shards.front().record->layout, &Split::cuts,
                               &Placement::split);
  };
  return leaves_call(origin.id().role) && !is_expert(origin.id()) &&
         std::ranges::any_of(step.candidate.tensors(), declares_cut);
}

}  // namespace

std::size_t arrival_of(const Step& step, std::size_t index) {
  const auto sum = [](const Shard& shard) { return shard.record->checksum; };
  for (std::size_t i = index; i-- > 0;) {
    if (step.outcomes[i].id().role != Role::output_grad) break;
    const Tensor& inner = step.outcomes[index].tensor();
    const Tensor& outer = step.outcomes[i].tensor();
    if (inner.id.role == Role::output_grad &&
        step.reference.call(inner.call).parent == outer.call &&
        std::ranges::equal(inner.shards, outer.shards, {}, sum, sum))
      index = i;
  }
  return index;
}

std::vector<const Outcome*> unreduced_before(const Step& step, std::size_t index) {
  const Outcome& failed = step.outcomes[index];
  std::vector<const Outcome*> chain;
  index = arrival_of(step, index);
  const Tensor* event = &step.outcomes[index].tensor();
  bool has_partial = true;
  while (index-- > 0) {
    const Outcome& outcome = step.outcomes[index];
    const Tensor& tensor = outcome.tensor();
    if (outcome.state != State::matched || tensor.call < 0) continue;
    if (tensor.call != event->call || tensor.id.role != event->id.role) {
      if (!std::exchange(has_partial, false)) break;
      event = &tensor;
    }
    const Hypothesis& layout = outcome.fit.value().hypothesis;
    if (has_partial || !layout.candidate.partial() || layout.reference.partial()) continue;
    chain.push_back(&outcome);
    has_partial = true;
  }
  // A module that cuts its result has no replicas to compare. It then lacks most of the sum.
  const Fit& fit = failed.fit.value();
  const bool cut_up = !chain.empty() && chain.front()->tensor().call == failed.tensor().call &&
                      fit.copies.size() == 1 && fit.statistics().angle > 0.3 &&
                      !fit.hypothesis.candidate.partial();
  if (!cut_up && !chain.empty() && !replicas_differ(failed.question, step.aligned(failed)))
    chain.clear();
  return chain;
}

Finding blame_call(Step& step, const Step* previous, std::size_t index) {
  const Outcome& failed = step.outcomes[index];
  Finding finding = explain(step, previous, failed);
  const Tensor& arrived = step.outcomes[arrival_of(step, index)].tensor();
  finding.module = step.reference.module_of(author_of(step.reference, arrived));
  if (const auto chain = unreduced_before(step, index); !chain.empty()) {
    const bool promised = broke_its_promise(step, *chain.back());
    const Outcome* partial = promised ? chain.back() : chain.front();
    const auto ranks = summed_ranks(step.aligned(*partial).alignment);
    const int call = partial->tensor().call;
    finding.module = step.reference.module_of(promised ? call : step.reference.call(call).parent);
    finding.phase = partial->phase;
    finding.cause = Cause::missing_reduction;
    finding.evidence = {
        fmt::format("{} is a partial sum: it matches the reference only when added up over {}",
                    in_words(partial->id()), describe_ranks(ranks)),
        fmt::format("it is used without that sum, and so {} differs", in_words(failed.id()))};
    finding.explanation =
        fmt::format("an all-reduce over {} is missing", name_group(step.candidate, ranks));
  } else if (!leaves_call(failed.id().role)) {
    const bool loss = step.reference.call(arrived.call).parent < 0;
    finding.evidence.push_back(
        loss ? "all before it matches, so the fault is in the code around the model, such as the "
               "loss"
             : fmt::format("all before it matches, so the fault is in {}'s own code",
                           finding.module.empty() ? "the model" : finding.module));
  }
  finding.subject = finding.module;
  return finding;
}

}  // namespace ttrace
