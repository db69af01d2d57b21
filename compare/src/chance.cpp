#include "chance.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace ttrace {
namespace {

using State = Outcome::State;

/// Masks also differ where an input is zero in one run only.
constexpr double kSameMask = 0.03;

std::string owner_of(const Catalog& catalog, const Tensor& mark) {
  const std::string module = catalog.module_of(author_of(catalog, mark));
  return module.empty() ? "the model" : module;
}

/// Whether the call, or one inside it, is a random draw that is not known to be the same in both.
bool draws_unseen(const Step& step, const Catalog& catalog, const CallNode& call) {
  if (call.module.ends_with(kRandomMark)) return true;
  if (call.module.ends_with(kDropoutMark)) {
    const Outcome* mask = step.find({catalog.step(), call.module, call.index, Role::output});
    return mask == nullptr || mask->state != State::matched;
  }
  return std::ranges::any_of(
      call.children, [&](int child) { return draws_unseen(step, catalog, catalog.call(child)); });
}

/// If both runs take the best of their own scores, then what one run's choice loses on the other's
/// scores is at most what the scores differ by. The two alignments have the same slots.
bool only_ties_differ(const Alignment& scores, const Alignment& choices) {
  double lost = 0;
  double allowed = 0;
  std::array<std::vector<double>, 4> rows;
  for (const auto& link : choices.links) {
    const Assembly& reference = choices.reference[link.reference];
    const auto& theirs = choices.candidate[link.candidate].slots;
    for (std::size_t r = 0; r < reference.slots.size(); ++r) {
      for (std::size_t c = 0; c < theirs.size(); ++c) {
        const auto add = [&](const Overlap& o) {
          for (auto& row : rows) row.resize(static_cast<std::size_t>(o.size));
          reference.slots[r].version(0).read(o.reference, 1, rows[0]);
          theirs[c].version(0).read(o.candidate, 1, rows[1]);
          scores.reference.at(link.reference).slots.at(r).version(0).read(o.reference, 1, rows[2]);
          scores.candidate.at(link.candidate).slots.at(c).version(0).read(o.candidate, 1, rows[3]);
          for (std::size_t i = 0; i < rows[0].size(); ++i) {
            const double moved = rows[0][i] - rows[1][i];
            if (moved == 0 || !std::isfinite(rows[2][i] + rows[3][i])) continue;
            lost += moved * rows[2][i];
            allowed += std::abs(moved) *
                       (std::abs(rows[2][i] - rows[3][i]) + (1e-9 * std::abs(rows[2][i])));
          }
        };
        for (const Box& box : link.boxes)
          for_each_overlap(reference.slots[r], theirs[c], reference.shape, box, add);
      }
    }
  }
  return std::abs(lost) <= allowed;
}

}  // namespace

void judge_mark(Step& step, Outcome& outcome) {
  TensorId id = outcome.id();
  id.role = Role::input;
  const Outcome* input = step.find(id);
  outcome.state = State::excused;
  outcome.reason = "its input could not be lined up";
  if (input == nullptr || !input->fit || input->fit->hypothesis.candidate.partial()) return;
  outcome.question.rows = input->question.rows;
  outcome.question.limits = [](const Statistics&) {
    return Tolerance{INFINITY, INFINITY, INFINITY};
  };
  outcome.fit = step.aligner.test(outcome.question, input->fit->hypothesis);
  if (!outcome.fit) return;
  const Statistics& s = outcome.fit->statistics();

  if (id.module.ends_with(kDropoutMark)) {
    outcome.reason = "the two runs drew different masks";
    if (s.error <= kSameMask) outcome.state = State::matched;
    if (s.error > kSameMask && step.other_mask == nullptr) step.other_mask = &outcome;
    return;
  }
  outcome.reason = "the two runs choose different numbers of entries";
  if (std::abs(s.candidate_norm - s.reference_norm) > 1e-9 * s.reference_norm) return;
  outcome.state = State::matched;
  if (s.differing_rows > 0 && input->state == State::matched) {
    const auto scores = step.aligner.test(input->question, input->fit->hypothesis);
    if (scores && !only_ties_differ(scores->alignment, outcome.fit->alignment)) {
      outcome.question.limits = [](const Statistics&) { return Tolerance{}; };
      outcome.fit = step.aligner.test(outcome.question, input->fit->hypothesis);
      return;
    }
  }
  const bool replayed =
      std::ranges::all_of(outcome.question.candidate->shards, [](const Shard& shard) {
        return shard.record->replaced || shard.record->stored().size() == 0;
      });
  if (s.differing_rows == 0 || replayed) return;
  // Scores that differ are a finding already, unless an earlier tie made them differ.
  if (step.first_tie == nullptr && input->state != State::matched) return;
  if (step.first_tie == nullptr) step.first_tie = &outcome;
  step.tied_share += static_cast<double>(s.differing_rows) / static_cast<double>(s.rows);
}

std::optional<Problem> set_aside_ties(Step& step) {
  if (step.first_tie == nullptr) return std::nullopt;
  // A token that goes elsewhere changes wholly, and the others hardly.
  const double reach = 0.1 + (4 * std::sqrt(step.tied_share));
  const auto gross = [&](const Outcome& outcome) {
    const Statistics& s = outcome.fit.value().statistics();
    return is_floating(outcome.tensor().dtype()) && outcome.phase != Phase::optimizer &&
           (s.non_finite > 0 || (s.error > reach && s.effective_rows >= 8));
  };
  // One expert may have had few tokens, so only most of them together are evidence.
  std::map<std::string, int> majority;
  for (const Outcome& outcome : step.outcomes) {
    if (outcome.fit) majority[kind_of(to_string(outcome.id()))] += gross(outcome) ? 1 : -1;
  }
  bool after = false;
  int aside = 0;
  for (Outcome& outcome : step.outcomes) {
    after = after || &outcome == step.first_tie;
    const bool expert = is_expert(outcome.id());
    if (!after || (outcome.state != State::failed && !(expert && outcome.state == State::missing)))
      continue;
    if (outcome.fit && gross(outcome) &&
        (!expert ||
         (!is_activation(outcome.id().role) && majority[kind_of(to_string(outcome.id()))] > 0))) {
      continue;
    }
    outcome.state = State::unsure;
    outcome.reason = "it follows a tie in routing that went the other way";
    outcome.fit.reset();
    ++aside;
  }
  if (aside == 0) return std::nullopt;
  const Statistics& s = step.first_tie->fit.value().statistics();
  return Problem{
      fmt::format("the two runs routed tokens differently in step {}, at scores that tie",
                  step.reference.step()),
      {fmt::format(
           "in {}, {} of {} rows chose otherwise, although the scores match within round-off",
           owner_of(step.reference, step.first_tie->tensor()), s.differing_rows, s.rows),
       fmt::format("that is harmless, but {} tensors after it cannot be judged", aside)},
      "use `ttrace check`, or record the candidate with --routing-from REFERENCE"};
}

std::optional<Problem> check_random_draws(const Step& step) {
  std::optional<std::string> where;
  for (const Outcome& outcome : step.outcomes) {
    if (&outcome == step.other_mask) where = owner_of(step.reference, outcome.tensor());
    if (!where && outcome.state != State::failed) continue;
    if (!where && outcome.phase == Phase::forward) {
      const int author = author_of(step.reference, outcome.tensor());
      const CallNode& ours = step.reference.call(std::max(author, 0));
      const CallNode* theirs = step.candidate.find_call(ours.module, ours.index);
      if (theirs != nullptr && draws_unseen(step, step.reference, ours) &&
          draws_unseen(step, step.candidate, *theirs)) {
        where = ours.module.empty() ? "the model" : ours.module;
      }
    }
    break;
  }
  if (!where) return std::nullopt;
  const std::string flags = step.candidate.fact("dropout_flags");
  return Problem{
      "the two runs drew different dropout masks or other random numbers",
      {fmt::format("they agree up to the draw in {}, in step {}", *where, step.reference.step()),
       "one seed gives different draws under different shardings"},
      fmt::format("record both with dropout and other noise off{}; `ttrace check` turns off "
                  "the dropout that it can find",
                  flags.empty() ? "" : " (" + flags + ")")};
}

}  // namespace ttrace
