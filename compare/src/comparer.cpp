#include "comparer.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "diagnose/diagnose.h"
#include "invariants.h"
#include "log_probabilities.h"
#include "measure/scan.h"
#include "step_offset.h"
#include "trace_input.h"
#include "ttrace/missing_steps.h"
#include "verdict/exemptions.h"
#include "verdict/verdict.h"

namespace ttrace {
namespace {

template <typename Item>
void append(std::vector<Item>& items, std::vector<Item> more) {
  if (items.empty()) return items.swap(more);
  items.insert(items.end(), std::move_iterator(more.begin()), std::move_iterator(more.end()));
}

/// The same fault is waived again in every step.
bool is_listed(const std::vector<Finding>& waived, const Finding& finding) {
  const auto tensor_of = [](const Finding& some) {
    TensorId id = some.tensor.value_or(TensorId{});
    id.step = 0;
    return id;
  };
  return std::ranges::count(waived, tensor_of(finding), tensor_of) > 0;
}

}  // namespace

Comparer::Comparer(const std::filesystem::path& reference, const CompareOptions& options)
    : reference_(reference),
      options_(options),
      requested_(requested_steps(reference_)),
      steps_(chosen_steps(reference_, requested_, options.steps)) {}

void Comparer::begin(const Trace* stored, Communicator& communicator) {
  const Run run = stored != nullptr ? stored->run().value_or(Run{}) : Run{};
  model_.is_isolated = report_.isolated = run.substitution == Substitution::activations;
  model_.tight = report_.tight = options_.tight;
  agree(communicator, [&] {
    if (stored != nullptr) pair_steps(*stored);
    model_.plain = Calibration::load(reference_.folder());
    if (report_.isolated)
      model_.isolated = Calibration::load(reference_.folder(), Calibration::Mode::isolated);
  });
  expect_same(communicator,
              fmt::format("{} {} {} {}", fmt::join(steps_, " "), options_.false_alarm_rate,
                          model_.plain.has_value(), report_.isolated),
              "steps, calibration and false-alarm rate");
  for (const Trace* trace : {&std::as_const(reference_), stored}) {
    if (trace == nullptr) continue;
    auto marked = incomplete_marker_problem(trace->folder());
    expect_same(communicator, marked ? "marked" : "", "files in " + trace->folder().string());
    if (!incomplete_) incomplete_ = std::move(marked);
  }
  if (report_.isolated && steps_.back() > 0) report_.notes.push_back(Evidence{"steps-restarted"});
  if (!run.weights_from.empty()) report_.notes.push_back(Evidence{"weights-loaded"});
}

void Comparer::pair_steps(const Trace& candidate) {
  const int offset = report_.step_offset =
      options_.step_offset ? *options_.step_offset
                           : find_step_offset(reference_, steps_, candidate, options_.rules);
  if (offset < 0 || offset > steps_.back()) {
    throw Error(fmt::format("the step offset of {} leaves no step to compare", offset),
                {fmt::format("the reference has step {}", fmt::join(steps_, ", "))},
                "give the reference's step at which the candidate resumes");
  }
  std::erase_if(steps_, [&](int step) { return step < offset; });
}

void Comparer::add(std::vector<TraceFile> candidate, Executor& executor) {
  const int step = candidate.front().header().step + report_.step_offset;
  Correspondence runs =
      translator_.translate(pair_files(open_together(reference_, step, executor.communicator()),
                                       std::move(candidate), options_.rules, executor.held()),
                            executor);
  expect_one_selection(runs.reference);
  expect_one_selection(runs.candidate);
  set_margins(runs.reference);
  expect_own_calibration(model_.plain, reference_.folder(), runs.reference);
  expect_own_calibration(model_.isolated, reference_.folder(), runs.reference);

  const bool settled = !report_.findings.empty() || waiver_spreads_ || report_.problem;
  auto judged = std::make_unique<JudgedRuns>(
      std::move(runs), model_, previous_.get(),
      JudgeOptions{.isolated = report_.isolated, .has_diverged = settled}, executor);
  TensorResults& results = judged->results;
  const CheckInput in{judged->runs,
                      results,
                      previous_ ? &previous_->runs : nullptr,
                      step == steps_.front(),
                      step == steps_.back(),
                      report_.isolated,
                      executor};
  // The values are hashed as they are compared, so no conclusion may come before this.
  verify_values(executor, in.reference.files());
  verify_values(executor, in.candidate.files());
  if (settled) {
    results.exempt(harmlessly_missing(in));
    if (waiver_spreads_ && report_.findings.empty()) results.exempt(all_differing(results));
  } else {
    apply_checks(in, results);
  }

  if (!report_.problem && report_.findings.empty()) append(report_.notes, notes_on_coverage(in));
  append(report_.notes, notes_on_settings(in));
  note_translation(in);
  if (results.tolerances.allowances.on_twins()) note_exactness(in);
  report_.sketched |= in.reference.has_sketches() || in.candidate.has_sketches();
  if (model_.plain && results.tolerances.calibrated())
    report_.calibration_runs = model_.plain->runs();
  previous_.reset();  // Before the report grows.
  for (const auto& [allowance, use] : results.allowances_used) {
    AllowanceUse& total = report_.allowances[allowance];
    total = {total.tensors + use.tensors, std::max(total.factor, use.factor)};
  }
  report_.dtype = coarser(
      report_.dtype, results.tolerances.is_quantized() ? DType::e4m3 : results.tolerances.dtype());
  Coverage coverage = coverage_of(in, std::exchange(formula_bounds_, {}));
  append(report_.compared, std::move(coverage.compared));
  append(report_.skipped, std::move(coverage.skipped));
  previous_ = std::move(judged);
}

void Comparer::note_translation(const CheckInput& in) {
  const Translation& translation = in.runs.translation;
  if (in.is_first_step) report_.mapping = with_stars(translation.conversions);
  if (!report_.log_probabilities) report_.log_probabilities = compare_log_probabilities(in);
  for (const std::string& module : in.candidate.info().compiled) report_.compiled.insert(module);
  if (translation.is_port() || translation.decodes || translation.step_offset != 0 ||
      !report_.compiled.empty() || !in.reference.info().compiled.empty())
    report_.can_substitute = false;
  append(report_.notes, notes_on_translation(in));
}

void Comparer::note_exactness(const CheckInput& in) {
  report_.exact = true;
  // A step's files list the leaks of the steps before it too.
  report_.reference_leaks = in.reference.info().leaks;
  report_.candidate_leaks = in.candidate.info().leaks;
  append(report_.notes, notes_on_exactness(in));
  const TensorResult* rounded = in.results.first_rounded_start;
  if (rounded != nullptr && rounded->id().role == Role::weight && !report_.problem)
    report_.remedy = Remedy::load_weights;
}

/// The false-alarm rate is for all tensors of all steps together.
void Comparer::set_margins(const RunGraph& reference) {
  if (reference.step() != steps_.front()) return;
  model_.margins =
      Margins(options_.false_alarm_rate, std::ssize(reference.tensors()) * std::ssize(steps_));
}

void Comparer::apply_checks(const CheckInput& in, TensorResults& results) {
  const bool comparable = take_turns(in, results, Turn::same_data, Turn::finite_reference);
  if (report_.remedy == Remedy::load_weights || report_.remedy == Remedy::turn_off_dropout)
    report_.foreseen = run_checks(in, Turn::padding).findings;
  const auto ties = comparable ? explained_by_ties(results) : std::vector<Exemption>();
  results.exempt(ties);
  results.exempt(harmlessly_missing(in));
  if (comparable) take_turns(in, results, Turn::settings, Turn::final_values);
  if (!report_.findings.empty()) narrow_down(in);
  if (report_.findings.empty() && report_.waived.empty() && !report_.problem &&
      in.executor.held() == nullptr)
    test_invariants(in);
  if (ties.empty()) return;
  report_.problem = tie_evidence(results, ties.size());
  report_.remedy = Remedy::replay_routing;
  if (!report_.findings.empty()) report_.notes.push_back(Evidence{"ties-may-hide-faults"});
}

/// Stops at the first turn that has a finding or cannot tell, and returns whether there was none.
/// After a finding that is waived, it goes on in what does not depend on it.
bool Comparer::take_turns(const CheckInput& in, TensorResults& results, Turn first, Turn last) {
  for (Turn turn = first; turn <= last; turn = static_cast<Turn>(static_cast<int>(turn) + 1)) {
    CheckResult checked = run_checks(in, turn);
    formula_bounds_.merge(checked.formula_bounds);
    append(report_.notes, checked.notes);
    if (checked.incomparable) {
      report_.problem = checked.incomparable;
      report_.remedy = checked.remedy;
    }
    Diagnosis diagnosis = diagnose(in, turn, checked);
    if (diagnosis.leaked) report_.remedy = Remedy::isolate_again;
    std::vector<Finding> kept;
    std::vector<Finding> waived;
    for (Finding& finding : diagnosis.findings) {
      finding.waiver = options_.rules.waiver(finding).value_or("");
      (finding.waiver.empty() ? kept : waived).push_back(std::move(finding));
    }
    append(report_.findings, merge_alike(std::move(kept)));
    for (Finding& finding : merge_alike(waived)) {
      if (!is_listed(report_.waived, finding)) report_.waived.push_back(std::move(finding));
    }
    if (report_.problem || !report_.findings.empty() || (diagnosis.is_last && waived.empty()))
      return false;
    for (const Finding& finding : waived) {
      auto downstream = downstream_of(in, finding);
      for (const Exemption& exempt : downstream)
        waiver_spreads_ |= results.all[exempt.index].phase != Phase::setup;
      results.exempt(std::move(downstream));
    }
  }
  return true;
}

void Comparer::test_invariants(const CheckInput& in) {
  CheckResult checked = test_invariants_of_both(in);
  append(report_.notes, std::move(checked.notes));
  for (Finding& finding : checked.findings) {
    finding.waiver = options_.rules.waiver(finding).value_or("");
    (finding.waiver.empty() ? report_.findings : report_.waived).push_back(std::move(finding));
  }
}

void Comparer::narrow_down(const CheckInput& in) {
  Executor& executor = in.executor;
  auto ops = in.reference.files();
  if (options_.reference_ops) {
    ops =
        open_together(Trace(*options_.reference_ops), in.reference.step(), executor.communicator());
    verify_values(executor, ops);
  }
  if (!in.runs.translation.is_port() && !in.runs.translation.decodes)
    report_.findings = with_operations(in, ops, std::move(report_.findings));
  // One process reads the whole tensor for a map, and only the first one renders a page.
  if (executor.held() == nullptr && executor.communicator().rank() == 0)
    report_.findings = with_heat_maps(in, std::move(report_.findings));
}

void Comparer::skip(int number, Evidence why, Communicator& communicator) {
  previous_.reset();
  const RunGraph graph(open_together(reference_, number, communicator));
  set_margins(graph);
  for (const Tensor* tensor : graph.tensors())
    report_.skipped.push_back({tensor->id, Evidence{"no-such-step"}});
  if (!report_.problem) report_.problem = std::move(why);
}

/// A reference that was asked for more steps may have crashed, with its status lost in a pipe.
void Comparer::end(int theirs) {
  const int ours = steps_.back();
  if (options_.steps && !is_cut_short()) return;
  if (is_cut_short() && theirs > ours && !report_.problem) {
    const std::string file = step_path(reference_.folder(), ours + 1, 0).string();
    report_.problem = Evidence{"reference-ends-early", {{"step", ours}, {"file", file}}};
  } else if (theirs > ours) {
    report_.notes.push_back(Evidence{"candidate-goes-on", {{"step", ours}}});
  } else if (options_.steps) {
    report_.notes.push_back(Evidence{"traces-end-early", {{"step", ours}}});
  }
}

Report Comparer::finished(Report report) const {
  if (incomplete_) report.problem = incomplete_;
  return with_verdict(std::move(report), options_.rules);
}

}  // namespace ttrace
