#include <algorithm>

#include "graph/run_graph.h"
#include "measure/scan.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {

Traits traits_of(const std::filesystem::path& trace) {
  const Trace opened(trace);
  const RunGraph graph(opened.open(opened.steps().front()));
  const RunInfo& info = graph.info();
  Traits traits{
      .dtype = graph.coarsest_dtype(false),
      .prevailing_dtype = graph.prevailing_dtype(false),
      .has_dropout = info.has_dropout,
      .has_topk = info.has_topk,
      .may_hide_dropout = !info.fused_dropout_rates.empty() || !info.dropout_flags.empty(),
      .loss_scale = info.backward_scale,
      .has_sketches = graph.has_sketches()};
  for (const Tensor* tensor : graph.tensors()) {
    for (const Shard& shard : tensor->shards) {
      const RecordView& record = *shard.record;
      traits.whole_bytes += stored_bytes({}, record.dtype, record.shape, record.range);
    }
    if (tensor->id.role != Role::weight) continue;
    traits.owners.insert(tensor->id.module);
    traits.has_whole_weights = traits.has_whole_weights && !tensor->is_sketched();
  }
  for (const CallNode& call : graph.calls()) traits.modules.insert(call.module);
  return traits;
}

bool overflows(const std::filesystem::path& trace) {
  const Trace opened(trace);
  Executor executor(0);
  for (const int step : opened.steps()) {
    auto files = opened.open(step);
    if (!RunInfo(files).first_loss_scale) return false;
    const RunGraph graph(std::move(files));
    const auto is_infinite = [&](const Tensor* tensor) {
      return (is_backward(tensor->id.role) || tensor->id.role == Role::gradient) &&
             tensor->missing().empty() && !is_finite(executor, *tensor);
    };
    const auto is_gradient = [](const Tensor* tensor) { return tensor->id.role == Role::gradient; };
    // Some optimizers drop the gradients of a step that they skip.
    if (std::ranges::any_of(graph.tensors(), is_infinite) ||
        (graph.info().pending_sync != PendingSync::none &&
         std::ranges::none_of(graph.tensors(), is_gradient)))
      return true;
  }
  return false;
}

}  // namespace ttrace
