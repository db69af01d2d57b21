#include <algorithm>

#include "checks/check.h"

namespace ttrace {
namespace {

/// Whether the call, or one inside it, is a random draw that is not known to be the same in both.
bool draws_unseen(const TensorResults& results, const RunGraph& run, const CallNode& call) {
  if (call.module.ends_with(kRandomModule)) return true;
  if (call.module.ends_with(kDropoutModule)) {
    const TensorResult* mask = results.find({run.step(), call.module, call.index, Role::output});
    return mask == nullptr || mask->status != Status::matched;
  }
  return std::ranges::any_of(
      call.children, [&](int child) { return draws_unseen(results, run, run.call(child)); });
}

/// The module of the first difference, if each run drew its own random numbers there.
std::optional<std::string> module_of_first_draw(const CheckInput& in) {
  for (const TensorResult& result : in.results.all) {
    if (&result == in.results.first_other_mask)
      return in.reference.module_of(in.reference.producer_of(result.tensor()));
    if (result.status != Status::failed) continue;
    if (result.phase != Phase::forward) break;
    const CallNode& ours =
        in.reference.call(std::max(in.reference.producer_of(result.tensor()), 0));
    const CallNode* theirs = in.candidate.find_call(ours.module, ours.index);
    // What a port or compiled code draws is not on record under this call.
    const bool is_hidden =
        in.runs.translation.is_port() || in.candidate.info().compiled.contains(ours.module);
    const bool both = theirs != nullptr && draws_unseen(in.results, in.reference, ours) &&
                      (is_hidden ? in.candidate.info().has_dropout
                                 : draws_unseen(in.results, in.candidate, *theirs));
    return both ? std::optional(ours.module) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

/// One seed gives other random numbers under another sharding.
CheckResult check_same_random_draws(const CheckInput& in, Turn turn) {
  const auto module = turn == Turn::same_random_draws ? module_of_first_draw(in) : std::nullopt;
  if (!module) return {};
  return {.incomparable = Evidence{"other-random-draws",
                                   {{"module", *module},
                                    {"step", in.reference.step()},
                                    {"flags", in.candidate.info().dropout_flags}}},
          .remedy = Remedy::turn_off_dropout};
}

}  // namespace ttrace
