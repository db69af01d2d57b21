#include <algorithm>
#include <memory>

#include "crew.h"
#include "step.h"
#include "ttrace/compare.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

/// Rows that are told by their content come in another order once the routing has changed.
bool is_wanted(const Outcome& outcome, Substitution what) {
  const TensorId& id = outcome.id();
  if (!outcome.fit || outcome.question.rows != nullptr) return false;
  if (id.module.ends_with(kChoiceMark) && id.role == Role::output) return true;
  return what == Substitution::activations && can_be_substituted(outcome);
}

/// The reference's values in the shape of one of the candidate's shards. What the reference lacks,
/// such as padding, stays as it was.
std::vector<double> reshard(const Alignment& alignment, std::size_t part, const Slot& slot,
                            double scale) {
  const Term& term = slot.versions.front().terms.front();
  std::vector<double> values(static_cast<std::size_t>(slot.flat.size()));
  widen(term.shard.values(), values);
  for (const auto& link : alignment.links) {
    if (link.candidate != part) continue;
    const Assembly& reference = alignment.reference[link.reference];
    for (const Slot& source : reference.slots) {
      for (const Box& box : link.boxes) {
        for_each_overlap(source, slot, reference.shape, box, [&](const Overlap& o) {
          source.versions.front().read(
              o.reference, 1 / (scale * term.weight),
              std::span(values).subspan(static_cast<std::size_t>(o.candidate),
                                        static_cast<std::size_t>(o.size)));
        });
      }
    }
  }
  return values;
}

class Planner {
 public:
  Planner(const Step& step, const fs::path& folder) : step_(step) {
    for (const TraceFile& file : step.candidate.files()) {
      writers_.push_back(
          std::make_unique<FileWriter>(step_path(folder, file.header().step, file.header().rank)));
    }
  }

  void add(const Outcome& outcome) {
    const auto fit = step_.aligner.test(outcome.question, outcome.fit.value().hypothesis);
    for (std::size_t part = 0; fit && part < fit->alignment.candidate.size(); ++part) {
      for (const Slot& slot : fit->alignment.candidate[part].slots) {
        // The reference does not say how a sum is to be shared out.
        if (slot.versions.front().terms.size() > 1) continue;
        const auto values = reshard(fit->alignment, part, slot, outcome.question.options.scale);
        for (const Piece& version : slot.versions) {
          for (const Shard& holder : version.holders)
            add(*outcome.question.candidate, holder, values);
        }
      }
    }
  }

  void commit() {
    for (std::size_t rank = 0; rank < writers_.size(); ++rank) {
      const TraceFile& file = step_.candidate.files()[rank];
      writers_[rank]->commit(file.header(), file.calls());
    }
  }

 private:
  /// A recomputation gets what its first pass got.
  void add(const Tensor& tensor, const Shard& shard, std::span<const double> values) {
    const auto bytes = narrow(values, shard.record->dtype);
    FileWriter& writer = *writers_.at(static_cast<std::size_t>(shard.rank));
    writer.add(shard.record->record(), bytes.data());
    for (const Shard& again : tensor.recomputed) {
      const bool same = again.rank == shard.rank && again.microbatch == shard.microbatch &&
                        again.record->shape == shard.record->shape &&
                        again.record->dtype == shard.record->dtype;
      if (same) writer.add(again.record->record(), bytes.data());
    }
  }

  const Step& step_;
  std::vector<std::unique_ptr<FileWriter>> writers_;
};

}  // namespace

void plan_substitutes(const fs::path& reference, const fs::path& earlier, const Rules& rules,
                      Substitution what, const fs::path& folder) {
  const Trace ours(reference);
  const Trace theirs(earlier);
  const Setting setting{
      .rules = rules,
      .margins = Margins(kDefaultFalseAlarmRate, 1000),
      .isolation = theirs.run() && theirs.run()->substitution == Substitution::activations,
      .planning = true};
  fs::create_directories(folder);
  const Crew crew(0);
  std::unique_ptr<Step> previous;
  for (const int number : theirs.steps()) {
    if (std::ranges::count(ours.steps(), number) == 0) continue;
    auto step = std::make_unique<Step>(ours.open(number), theirs.open(number), setting);
    judge_step(*step, previous.get(), false);
    Planner planner(*step, folder);
    for (const Outcome& outcome : step->outcomes) {
      if (is_wanted(outcome, what)) planner.add(outcome);
    }
    planner.commit();
    previous = std::move(step);
  }
}

}  // namespace ttrace
