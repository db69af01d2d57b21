#include "commands.h"

#include <fmt/format.h>

#include <cstdlib>

#include "console.h"
#include "follow_up.h"
#include "gate_file.h"
#include "job.h"
#include "mpi_communicator.h"
#include "record.h"
#include "ttrace/agree.h"
#include "ttrace/mapping.h"
#include "ttrace/render.h"
#include "ttrace/rules_file.h"
#include "ttrace/suggest.h"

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

void check_ops(const Recording& recording) {
  if (recording.run.ops.empty()) return;
  const auto modules = traits_of(recording.folder).modules;
  for (const std::string& module : recording.run.ops) {
    if (module.empty() || modules.contains(module)) continue;
    const auto close = closest_name(module, {modules.begin(), modules.end()});
    throw Error(
        fmt::format("--ops names '{}', but no such module ran", module),
        {fmt::format("{} holds the trace without its ops", recording.folder.string())},
        close ? fmt::format("did you mean '{}'?", *close) : "`ttrace show` lists the modules");
  }
}

template <typename AnyReport>
int deliver(const ReportFiles& files, const AnyReport& report, Verdict verdict) {
  print_report(to_text(report));
  std::ignore = std::fflush(stdout);
  files.save(report);
  return static_cast<int>(verdict);
}

fs::path gate_file_of(const Arguments& arguments) {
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
Gate gate_of(const Arguments& arguments, std::vector<fs::path>& inputs) {
  const LoadRules load = [&](const fs::path& path) {
    return load_rules(inputs.emplace_back(path));
  };
  Gate gate;
  if (arguments.candidate.empty() && arguments.reference.empty()) {
    const fs::path file = gate_file_of(arguments);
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
  return gate;
}

}  // namespace

int run_record(const Arguments& arguments) {
  Recording recording{
      .command = arguments.command,
      .folder = arguments.folder,
      .run = {.steps = setting(arguments, "steps", parse_step_range).value_or(Steps{})},
      .weights_from = reference_of(arguments),
      .rules = rules_of(arguments),
      .overwrite = arguments.overwrite,
      .timeout = setting(arguments, "timeout", parse_duration).value_or(kNoLimit)};
  for (const std::string& module : arguments.ops)
    recording.run.ops.insert(module == "<model>" ? "" : module);
  const std::string& source = arguments.isolate.empty() ? arguments.routing : arguments.isolate;
  if (!source.empty()) {
    // The first run shows how the reference's tensors are to be sharded.
    recording.run.stops = true;
    recording.run.steps.end = std::min(recording.run.steps.end, last_step(source) + 1);
    if (std::error_code ignored; fs::equivalent(source, recording.folder, ignored)) {
      throw Error("the reference and the new trace are one folder", {}, "record into another one");
    }
  }
  for (const std::string& other : {source, arguments.reference}) {
    if (const auto run = other.empty() ? std::nullopt : read_run(other))
      recording.run.without_dropout = run->without_dropout;
  }
  prepare_capture();
  record(recording);
  check_ops(recording);
  if (!source.empty()) {
    recording.overwrite = true;
    std::ignore = record_with_substitutes(
        recording, source, recording.folder,
        arguments.isolate.empty() ? Substitution::choices : Substitution::activations,
        {.rules = recording.rules});
  }
  if (arguments.calibrate) calibrate_recording(recording, std::nullopt, Calibration::Mode::plain);
  if (arguments.calibrate_isolation)
    calibrate_recording(recording, std::nullopt, Calibration::Mode::isolated);
  const std::string summary = to_text(take_inventory(recording.folder), false);
  say(fmt::format("{} holds {}", arguments.folder, summary.substr(0, summary.find('\n'))));
  return 0;
}

int run_compare(const Arguments& arguments) {
  std::vector<fs::path> inputs = {arguments.reference, arguments.candidate};
  if (arguments.settings.contains("rules")) inputs.emplace_back(arguments.settings.at("rules"));
  std::unique_ptr<Communicator> mpi;
  try {
    mpi = join_mpi_communicator(arguments.mpi);
  } catch (const Error&) {
    arguments.reports.begin(false, inputs);  // An earlier verdict must not stay in them.
    throw;
  }
  // mpirun gives its ranks a terminal, even a lone one, wherever its own output goes.
  if (mpi || std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) ::setenv("NO_COLOR", "1", 1);
  Communicator& communicator = mpi ? *mpi : single_process();
  const bool speaks = communicator.rank() == 0;
  agree(communicator, [&] {
    if (speaks) arguments.reports.begin(false, inputs);
  });
  Report report;
  try {
    CompareOptions options{.threads = mpi ? std::max(arguments.threads, 1) : arguments.threads,
                           .communicator = &communicator};
    std::string rules;
    agree(communicator, [&] {
      options.rules = rules_of(arguments);
      if (mpi) rules = setting(arguments, "rules", read_text).value_or("");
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
    say(fmt::format("rank {} of {} read {} bytes of values", communicator.rank(),
                    communicator.size(), bytes_read()));
  agree(communicator, [&] {
    if (speaks) deliver(arguments.reports, report, report.verdict);
  });
  return static_cast<int>(report.verdict);
}

int run_check(const Arguments& arguments) {
  const bool of_file = arguments.reference.empty() && arguments.candidate.empty();
  GateReport report;
  const auto attempt = [&](auto work) {
    try {
      work();
    } catch (const Error& error) {
      report.problem = error.problem();
    } catch (const fs::filesystem_error& error) {
      report.problem = {
          "a file operation failed", {error.what()}, "check that --dir is writable and has space"};
    }
  };
  Gate gate;
  std::vector<fs::path> inputs;
  attempt([&] { gate = gate_of(arguments, inputs); });
  const ReportFiles files = report.problem ? arguments.reports.expendable() : arguments.reports;
  files.begin(of_file, inputs);
  if (!report.problem) {
    attempt([&] {
      prepare_capture();
      report = run_gate(gate);
    });
  }
  if (of_file) return deliver(files, report, report.verdict());
  return deliver(
      files, report.problem ? Report{.problem = report.problem} : report.candidates.front().report,
      report.verdict());
}

int run_show(const Arguments& arguments) {
  const auto inventory =
      take_inventory(arguments.folder, {.pattern = arguments.pattern,
                                        .steps = setting(arguments, "steps", parse_step_range),
                                        .reference = reference_of(arguments),
                                        .rules = rules_of(arguments),
                                        .statistics = arguments.statistics});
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
