#include "commands.h"

#include <fmt/format.h>

#include <cstdlib>

#include "console.h"
#include "mpi_communicator.h"
#include "process_launcher.h"
#include "ttrace/agree.h"
#include "ttrace/audit.h"
#include "ttrace/gate.h"
#include "ttrace/mapping.h"
#include "ttrace/render.h"
#include "ttrace/shell.h"

namespace ttrace {
namespace {

namespace fs = std::filesystem;

template <typename Parse>
auto setting(const Arguments& arguments, const std::string& key, Parse parse) {
  const auto found = arguments.settings.find(key);
  return found == arguments.settings.end() ? std::nullopt : std::optional(parse(found->second));
}

Rules rules_of(const Arguments& arguments) {
  return setting(arguments, "rules", load_rules).value_or(Rules());
}

std::optional<fs::path> reference_of(const Arguments& arguments) {
  return arguments.reference.empty() ? std::nullopt : std::optional<fs::path>(arguments.reference);
}

template <typename AnyReport>
int print_and_save(const ReportFiles& files, const AnyReport& report, Verdict verdict) {
  print_report(to_text(report));
  std::ignore = std::fflush(stdout);
  files.save(report);
  return static_cast<int>(verdict);
}

/// The file may be one that the user has edited since, so this comes before any job.
void expect_new_rules_file(const Arguments& arguments) {
  if (std::error_code ignored; fs::is_regular_file(arguments.rules_to_write, ignored))
    throw Error(fmt::format("--write-rules would replace {}", arguments.rules_to_write), {},
                "name a new file, or remove that one");
}

void write_rules(const Arguments& arguments, const Report& report) {
  if (arguments.rules_to_write.empty()) return;
  if (report.mapping.empty())
    return print_message(fmt::format("no weights were paired by value, so {} is not written",
                                     arguments.rules_to_write));
  write_text(arguments.rules_to_write, to_rules_file(report.mapping));
}

fs::path find_gate_file(const Arguments& arguments) {
  if (!arguments.config.empty()) return arguments.config;
  for (const char* name : {"ttrace.yaml", "ttrace.yml"}) {
    if (std::error_code ignored; fs::exists(name, ignored)) return name;
  }
  throw Error(
      fmt::format("{} has no ttrace.yaml", fs::current_path().string()), {},
      "write one as `ttrace check --help` shows, name it with --config, or give --reference "
      "and --candidate");
}

/// Adds each file that it reads to `inputs`, even if it then throws.
Gate make_gate(const Arguments& arguments, std::vector<fs::path>& inputs) {
  const LoadRules load = [&](const fs::path& path) {
    return load_rules(inputs.emplace_back(path));
  };
  Gate gate;
  if (arguments.candidate.empty() && arguments.reference.empty()) {
    const fs::path file = find_gate_file(arguments);
    inputs.push_back(file);
    gate = read_gate_file(file, load);
    select_candidates(gate, arguments.names);
  } else if (arguments.candidate.empty() || arguments.reference.empty()) {
    throw Error("--reference and --candidate go together", {}, "give a command to each");
  } else if (!arguments.names.empty() || !arguments.config.empty()) {
    throw Error(fmt::format("'{}' does not go with --reference and --candidate",
                            arguments.names.empty() ? "--config" : arguments.names.front()),
                {}, "put each command in quotes, or use ttrace.yaml alone");
  } else {
    gate.reference.command = arguments.reference;
    gate.candidates.push_back({.command = arguments.candidate});
  }
  for (const auto& [key, text] : arguments.settings) apply_setting(gate, key, text, load);
  auto& files = gate.reference.depends_on;
  files.insert(files.end(), arguments.depends_on.begin(), arguments.depends_on.end());
  inputs.insert(inputs.end(), files.begin(), files.end());
  if (!arguments.versions.empty()) gate.reference.versions = arguments.versions;
  gate.reuse = !arguments.no_reuse;
  expect_new_rules_file(arguments);
  if (!arguments.rules_to_write.empty() && gate.candidates.size() > 1)
    throw Error("--write-rules takes one candidate", {}, "name it after `check`");
  return gate;
}

}  // namespace

int run_record(const Arguments& arguments) {
  const bool forward_only = arguments.settings.contains("forward-only");
  Recording recording{
      .command = arguments.command,
      .folder = arguments.folder,
      .run = {.steps = setting(arguments, "steps", parse_step_range)
                           .value_or(forward_only ? Steps{0, 1} : Steps{}),
              .without_dropout = arguments.no_dropout,
              .exact = arguments.settings.contains("exact"),
              .sketching = arguments.settings.contains("sketch") ? Sketching::always
                                                                 : Sketching::as_scripted,
              .keeps_weights = arguments.keep_weights,
              .forward_only = forward_only},
      .weights_from = reference_of(arguments),
      .rules = rules_of(arguments),
      .overwrite = arguments.overwrite,
      .timeout = setting(arguments, "timeout", parse_duration).value_or(kNoLimit)};
  for (const std::string& module : arguments.ops)
    recording.run.ops.insert(module == "<model>" ? "" : module);
  for (const std::string& module : arguments.whole)
    recording.run.whole.insert({module == "<model>" ? "*" : module, module + ".*"});
  RecordOptions options = arguments.record;
  options.reference = arguments.isolate.empty() ? arguments.routing : arguments.isolate;
  if (!arguments.routing.empty()) options.substitution = Substitution::routing;
  if (!arguments.isolate.empty()) options.substitution = Substitution::activations;
  ProcessLauncher launcher;
  launcher.build_capture();
  record_trace(recording, options, launcher);
  const std::string summary = to_text(take_inventory(recording.folder), false);
  launcher.print(
      fmt::format("{} holds {}", arguments.folder, summary.substr(0, summary.find('\n'))));
  return 0;
}

int run_compare(const Arguments& arguments) {
  std::vector<fs::path> inputs = {arguments.reference, arguments.candidate};
  if (arguments.settings.contains("rules")) inputs.emplace_back(arguments.settings.at("rules"));
  std::unique_ptr<Communicator> mpi;
  try {
    mpi = join_mpi_communicator(arguments.mpi);
  } catch (const Error&) {
    // An earlier verdict must not stay in the report files.
    arguments.reports.write_placeholders(false, inputs);
    throw;
  }
  // mpirun gives its ranks a terminal, even a lone one, wherever its own output goes.
  if (mpi || std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) ::setenv("NO_COLOR", "1", 1);
  Communicator& communicator = mpi ? *mpi : single_process();
  const bool is_root = communicator.rank() == 0;
  agree(communicator, [&] {
    if (is_root) arguments.reports.write_placeholders(false, inputs);
  });
  Report report;
  try {
    CompareOptions options{.threads = mpi ? std::max(arguments.threads, 1) : arguments.threads,
                           .communicator = &communicator};
    std::string rules;
    agree(communicator, [&] {
      options.rules = rules_of(arguments);
      if (mpi) rules = setting(arguments, "rules", read_text).value_or("");
      expect_new_rules_file(arguments);
      options.step_offset = setting(arguments, "step-offset", parse_step);
      options.steps = setting(arguments, "steps", parse_step_range);
      options.false_alarm_rate =
          setting(arguments, "false-alarm-rate", parse_rate).value_or(kDefaultFalseAlarmRate);
    });
    expect_same(communicator, rules, "rules");
    report = compare(arguments.reference, arguments.candidate, options);
  } catch (const Error& error) {
    report.problem = error.problem();
  }
  if (!environment_variable("TTRACE_PROFILE").empty())
    print_message(fmt::format("rank {} of {} read {} bytes of values", communicator.rank(),
                              communicator.size(), bytes_read()));
  agree(communicator, [&] {
    if (!is_root) return;
    print_and_save(arguments.reports, report, report.verdict);
    write_rules(arguments, report);
  });
  return static_cast<int>(report.verdict);
}

int run_check(const Arguments& arguments) {
  const bool of_file = arguments.reference.empty() && arguments.candidate.empty();
  Gate gate;
  std::vector<fs::path> inputs;
  GateReport report{.problem = catch_problem([&] { gate = make_gate(arguments, inputs); })};
  const ReportFiles files =
      report.problem ? arguments.reports.safe_to_replace() : arguments.reports;
  files.write_placeholders(of_file, inputs);
  if (!report.problem) {
    const auto problem = catch_problem([&] {
      ProcessLauncher launcher;
      launcher.build_capture();
      report = run_gate(gate, launcher);
    });
    if (problem) report.problem = problem;
  }
  const int status = of_file ? print_and_save(files, report, report.verdict())
                             : print_and_save(files, only_report(report), report.verdict());
  if (!report.problem) write_rules(arguments, only_report(report));
  return status;
}

int run_audit(const Arguments& arguments) {
  const bool of_trace = !arguments.has_dashes && arguments.command.size() == 1;
  std::vector<fs::path> inputs = {arguments.command.front()};
  if (arguments.settings.contains("rules")) inputs.emplace_back(arguments.settings.at("rules"));
  arguments.reports.write_placeholders(false, inputs);
  Report report;
  const auto problem = catch_problem([&] {
    Gate gate{.candidates = {{.command = shell_join(arguments.command), .audit = true}}};
    for (const auto& [key, text] : arguments.settings) apply_setting(gate, key, text);
    if (of_trace && gate.exact)
      throw Error("--exact needs a job to run, and not a trace", {},
                  "put the job's command after --");
    if (of_trace) {
      report =
          audit(arguments.command.front(), {gate.candidates.front().options.rules, gate.steps});
    } else {
      ProcessLauncher launcher;
      launcher.build_capture();
      report = only_report(run_gate(gate, launcher));
    }
  });
  if (problem) report = {.problem = problem};
  return print_and_save(arguments.reports, report, report.verdict);
}

int run_show(const Arguments& arguments) {
  const auto inventory =
      take_inventory(arguments.folder, {.pattern = arguments.pattern,
                                        .steps = setting(arguments, "steps", parse_step_range),
                                        .reference = reference_of(arguments),
                                        .rules = rules_of(arguments),
                                        .statistics = arguments.statistics});
  if (inventory.incomparable) throw Error(problem_of(*inventory.incomparable).value());
  if (!inventory.steps.empty()) fmt::print("{}", to_text(inventory, true));
  for (const Problem& problem : inventory.unreadable)
    fmt::print(stderr, "error: {}", to_text(problem));
  return inventory.unreadable.empty() ? 0 : static_cast<int>(Verdict::incomparable);
}

int run_verify(const Arguments& arguments) {
  const Verification verification = verify_trace(arguments.folder);
  fmt::print("{}", to_text(verification));
  return verification.problems.empty() ? 0 : static_cast<int>(Verdict::incomparable);
}

}  // namespace ttrace
