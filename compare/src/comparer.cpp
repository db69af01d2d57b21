#include "comparer.h"

#include <fmt/format.h>

#include <algorithm>

#include "absences.h"
#include "blame.h"
#include "chance.h"
#include "crew.h"
#include "heat_map.h"
#include "notes.h"
#include "operations.h"
#include "premises.h"
#include "provenance.h"
#include "scan.h"
#include "ttrace/shortfall.h"
#include "verdict.h"
#include "waivers.h"

namespace ttrace {
namespace {

std::vector<int> chosen_steps(const Trace& reference, const std::optional<Steps>& asked,
                              const std::optional<Steps>& wanted) {
  auto steps = reference.steps();
  std::erase_if(steps, [&](int step) { return wanted && !wanted->contains(step); });
  if (steps.empty()) {
    throw Error("the reference has none of the chosen steps",
                {fmt::format("it has step {}", fmt::join(reference.steps(), ", "))},
                "choose among those with --steps");
  }
  const int first = std::max(asked ? asked->begin : steps.front(), wanted ? wanted->begin : 0);
  if (steps.front() != first || steps.back() - first + 1 != std::ssize(steps)) {
    int lost = first;
    while (std::ranges::binary_search(steps, lost)) ++lost;
    throw Error(fmt::format("{} is incomplete: a step is missing", reference.folder().string()),
                {fmt::format("there is no {}", step_path(reference.folder(), lost, 0).string()),
                 fmt::format("it should begin with step {} and have no gap, but has step {}", first,
                             fmt::join(steps, ", "))},
                "copy the trace again, or record it anew");
  }
  return steps;
}

/// A replica that one rank left out would look like one that does not exist.
void expect_one_selection(const Catalog& catalog) {
  const auto selection = [](const TraceFile& file) {
    std::string text = "level:" + file.header().fact("level");
    for (const auto& [key, count] : file.header().facts) {
      if (key.starts_with("include:") || key.starts_with("exclude:")) text += ", " + key;
    }
    return text;
  };
  const std::string first = selection(catalog.files().front());
  for (const TraceFile& file : catalog.files()) {
    if (selection(file) == first) continue;
    throw Error(
        fmt::format("the ranks of one run captured different parts of step {}", catalog.step()),
        {fmt::format("rank 0 has {}", first),
         fmt::format("rank {} has {} {}", file.header().rank, selection(file),
                     file.path().empty() ? "" : "in " + file.path().string())},
        "give every rank the same level, include and exclude");
  }
}

}  // namespace

std::vector<TraceFile> open_together(const Trace& trace, int step) {
  std::vector<TraceFile> files;
  agree(Crew::current().communicator(), [&] { files = trace.open(step); });
  std::string digests;
  for (const TraceFile& file : files) digests += std::to_string(file.digest());
  expect_same(Crew::current().communicator(), digests,
              fmt::format("step {} in {}", step, trace.folder().string()));
  return files;
}

Comparer::Comparer(const std::filesystem::path& reference, const CompareOptions& options)
    : reference_(reference),
      options_(options),
      asked_(asked_steps(reference_)),
      steps_(chosen_steps(reference_, asked_, options.steps)) {}

void Comparer::begin(const std::optional<Run>& run) {
  report_.isolated = run && run->substitution == Substitution::activations;
  agree(Crew::current().communicator(), [&] {
    setting_.emplace(Setting{
        .rules = options_.rules,
        .margins = Margins(options_.false_alarm_rate, 1),
        .plain = Calibration::load(reference_.folder()),
        .isolated = report_.isolated
                        ? Calibration::load(reference_.folder(), Calibration::Mode::isolated)
                        : std::nullopt,
        .isolation = report_.isolated});
  });
  expect_same(Crew::current().communicator(),
              fmt::format("{} {} {} {}", fmt::join(steps_, " "), options_.false_alarm_rate,
                          setting_->plain.has_value(), report_.isolated),
              "steps, calibration and false-alarm rate");
  heed_marks(reference_.folder());
  if (run && !run->weights_from.empty()) {
    add_note(report_,
             "the candidate loaded the reference's starting weights, so its initialization was not "
             "checked");
  }
}

void Comparer::heed_marks(const std::filesystem::path& folder) {
  auto marked = marked_incomplete(folder);
  expect_same(Crew::current().communicator(), marked ? "marked" : "",
              "files in " + folder.string());
  if (!marked_) marked_ = std::move(marked);
}

void Comparer::add(std::vector<TraceFile> candidate) {
  auto reference = open_together(reference_, candidate.front().header().step);
  auto step = std::make_unique<Step>(std::move(reference), std::move(candidate), setting_.value());
  expect_one_selection(step->reference);
  expect_one_selection(step->candidate);
  set_margins(step->reference);
  for (const auto* calibration : {&setting_->plain, &setting_->isolated})
    check_provenance(*calibration, reference_.folder(), step->reference);
  judge(*step);
  add_outcomes(*step, report_);
  add_notes(*step, step->reference.step() == steps_.front(), report_);
  previous_ = std::move(step);
}

/// The false-alarm rate is for all tensors of all steps together.
void Comparer::set_margins(const Catalog& reference) {
  if (reference.step() != steps_.front()) return;
  setting_->margins =
      Margins(options_.false_alarm_rate, std::ssize(reference.tensors()) * std::ssize(steps_));
}

void Comparer::judge(Step& step) {
  const bool settled = !report_.findings.empty() || waiver_spreads_ || report_.problem;
  // The values are hashed as they are compared, so no conclusion may come before this.
  judge_step(step, previous_.get(), settled);
  verify_values(step.reference.files());
  verify_values(step.candidate.files());

  const bool first = step.reference.step() == steps_.front();
  const auto broken = settled ? std::nullopt : check_premises(step, first);
  const auto ties = settled || broken ? std::nullopt : set_aside_ties(step);
  excuse_absences(step);
  if (broken) {
    report_.problem = broken->problem;
    report_.remedy = broken->remedy;
  } else if (!settled) {
    add_blame(step);
  } else if (waiver_spreads_ && report_.findings.empty()) {
    excuse_everything(step);
  }
  if (!ties) return;
  report_.problem = ties;
  report_.remedy = Remedy::replay_choices;
  if (!report_.findings.empty())
    add_note(report_, "routing differed at ties, which may hide smaller and earlier faults");
}

void Comparer::add_blame(Step& step) {
  Blame found = blame(step, previous_.get());
  report_.findings = std::move(found.findings);
  for (Finding& finding : found.waived) {
    const auto same = [&](const Finding& known) { return known.tensor == finding.tensor; };
    if (std::ranges::none_of(report_.waived, same)) report_.waived.push_back(std::move(finding));
  }
  waiver_spreads_ = found.waiver_spreads;
  if (found.leaked) report_.remedy = Remedy::isolate_again;
  if (report_.findings.empty()) return;
  const auto ops = options_.reference_ops
                       ? open_together(Trace(*options_.reference_ops), step.reference.step())
                       : step.reference.files();
  if (options_.reference_ops) verify_values(ops);
  locate_operations(step, ops, report_.findings);
  // One process reads the whole tensor for a map, and only the first member renders a page.
  if (const Crew& crew = Crew::current(); crew.held() == nullptr && crew.communicator().rank() == 0)
    add_heat_maps(step, report_.findings);
}

void Comparer::skip(int number, Problem why) {
  previous_.reset();
  const Catalog catalog(open_together(reference_, number));
  set_margins(catalog);
  for (const Tensor* tensor : catalog.tensors())
    report_.skipped.push_back({tensor->id, "the candidate lacks this step"});
  if (!report_.problem) report_.problem = std::move(why);
}

/// A reference that was asked for more steps may have crashed, with its status lost in a pipe.
void Comparer::end(int theirs) {
  const int ours = steps_.back();
  if (options_.steps && options_.steps->end <= ours + 1) return;
  const bool asked = options_.steps || (asked_ && asked_->end > ours + 1);
  if (asked && theirs > ours && !report_.problem) {
    report_.problem = {
        fmt::format("the reference ends after step {}, and the candidate goes on", ours),
        {fmt::format("there is no {}", step_path(reference_.folder(), ours + 1, 0).string())},
        "see whether its job failed, or choose the steps with --steps"};
  } else if (theirs > ours) {
    add_note(
        report_,
        fmt::format("the candidate's steps after step {} were not compared: the reference has none",
                    ours));
  } else if (options_.steps) {
    add_note(
        report_,
        fmt::format("the traces end after step {}, before the last of the chosen steps", ours));
  }
}

Report Comparer::report() const& {
  Report copy = report_;
  if (marked_) copy.problem = marked_;
  draw_verdict(copy, options_.rules);
  return copy;
}

Report Comparer::report() && {
  if (marked_) report_.problem = marked_;
  draw_verdict(report_, options_.rules);
  return std::move(report_);
}

}  // namespace ttrace
