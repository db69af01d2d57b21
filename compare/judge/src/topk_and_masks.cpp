#include <algorithm>
#include <cmath>

#include "judge_state.h"

namespace ttrace {
namespace {

/// Equal masks still differ where an input is zero in one run only.
constexpr double kSameMask = 0.03;

/// If both runs take the best of their own scores, then what one run's choice loses on the other's
/// scores is at most what the scores differ by. The two alignments have the same tiles.
bool only_ties_differ(const Alignment& scores, const Alignment& choices, bool sorted) {
  double lost = 0;
  double allowed = 0;
  std::array<std::vector<double>, 4> rows;
  for (const auto& link : choices.links) {
    const Assembly& reference = choices.reference[link.reference];
    const auto& theirs = choices.candidate[link.candidate].tiles;
    for (std::size_t r = 0; r < reference.tiles.size(); ++r) {
      for (std::size_t c = 0; c < theirs.size(); ++c) {
        const auto add = [&](const ElementRun& o) {
          for (auto& row : rows) row.resize(static_cast<std::size_t>(o.size));
          reference.tiles[r].replica(0).read(o.reference, 1, rows[0]);
          theirs[c].replica(0).read(o.candidate, 1, rows[1]);
          scores.reference.at(link.reference).tiles.at(r).replica(0).read(o.reference, 1, rows[2]);
          scores.candidate.at(link.candidate).tiles.at(c).replica(0).read(o.candidate, 1, rows[3]);
          for (std::size_t i = 0; i < rows[0].size(); ++i) {
            const double moved = sorted ? rows[0][i] - rows[1][i]
                                        : std::min(rows[0][i], 1.0) - std::min(rows[1][i], 1.0);
            if (moved == 0 || !std::isfinite(rows[2][i] + rows[3][i])) continue;
            lost += moved * rows[2][i];
            allowed += std::abs(moved) *
                       (std::abs(rows[2][i] - rows[3][i]) + (1e-9 * std::abs(rows[2][i])));
          }
        };
        choices.visit(link, reference.tiles[r], theirs[c], add);
      }
    }
  }
  return std::abs(lost) <= allowed;
}

/// An unsorted top-k may return its choice in any order, which counts as a tie.
bool is_sorted(const Tensor& choice) {
  const Shard& shard = choice.shards.front();
  return shard.file->calls().at(static_cast<std::size_t>(shard.record->call_row)).type !=
         "unsorted";
}

void judge_topk(JudgeState& state, TensorResult& choice, const TensorResult& scores) {
  const Statistics& s = choice.statistics();
  if (s.differing_rows == 0) return;
  if (scores.status == Status::matched) {
    const auto aligned = state.aligner.align(scores.pair, scores.layout());
    if (aligned &&
        !only_ties_differ(*aligned, choice.comparison->alignment,
                          is_sorted(choice.tensor()) && is_sorted(*choice.pair.candidate))) {
      choice.pair.tolerance = fixed_tolerance(0);
      choice.comparison = state.aligner.compare(choice.pair, scores.layout());
      return;
    }
  }
  const bool replayed = std::ranges::all_of(choice.pair.candidate->shards, [](const Shard& shard) {
    return shard.record->replaced || shard.record->stored().size() == 0;
  });
  TensorResults& results = state.results;
  if (replayed) return;
  if (results.first_tie == nullptr) results.first_tie = &choice;
  results.tied_share += static_cast<double>(s.differing_rows) / static_cast<double>(s.rows);
}

}  // namespace

std::optional<NotJudged> judge_topk_or_mask(JudgeState& state, TensorResult& result) {
  TensorId id = result.id();
  id.role = Role::input;
  const TensorResult* input = state.results.find(id);
  if (input != nullptr && input->comparison && !input->layout().candidate.partial()) {
    result.pair.rows = input->pair.rows;
    result.pair.tolerance = fixed_tolerance(INFINITY);
    result.comparison = state.aligner.compare(result.pair, input->layout());
  }
  if (!result.comparison) return NotJudged{Status::excused, Evidence{"input-not-aligned"}};
  const Statistics& s = result.statistics();
  if (id.module.ends_with(kDropoutModule)) {
    if (s.error <= kSameMask) return std::nullopt;
    if (state.results.first_other_mask == nullptr) state.results.first_other_mask = &result;
    return NotJudged{Status::excused, Evidence{"other-mask"}};
  }
  if (std::abs(s.candidate_norm - s.reference_norm) > 1e-9 * s.reference_norm)
    return NotJudged{Status::excused, Evidence{"other-k"}};
  if (s.differing_rows > 0 && state.results.first_tie == nullptr &&
      input->status != Status::matched)
    return NotJudged{Status::excused, Evidence{"other-scores"}};
  judge_topk(state, result, *input);
  return std::nullopt;
}

}  // namespace ttrace
