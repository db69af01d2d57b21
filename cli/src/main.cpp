#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "commands.h"
#include "ttrace/render.h"
#include "ttrace/suggest.h"

namespace ttrace {
namespace {

constexpr int kCannotCompare = static_cast<int>(Verdict::incomparable);

/// `type` names the value in the help. Only a positional argument takes several words at once.
template <typename Value>
CLI::Option* add_value(CLI::App* command, const std::string& name, const std::string& type,
                       Value& value, const std::string& help) {
  CLI::Option* option = command->add_option(name, value, help)->type_name(type);
  return option->get_positional() ? option : option->allow_extra_args(false);
}

/// An option that is also a key of ttrace.yaml.
void add_setting(CLI::App* command, Arguments& a, const std::string& key, const std::string& type,
                 const std::string& help) {
  command
      ->add_option_function<std::string>(
          "--" + key, [&a, key](const std::string& text) { a.settings[key] = text; }, help)
      ->type_name(type);
}

void add_rules_option(CLI::App* command, Arguments& a) {
  add_setting(command, a, "rules", "FILE",
              "A YAML file of renames, conversions, layouts and waivers");
}

void add_exact_option(CLI::App* command, Arguments& a) {
  command->add_flag_callback(
      "--exact", [&a] { a.settings["exact"] = "true"; },
      "Run every op in float64, to find faults far below round-off");
}

CLI::Option* add_sketch_option(CLI::App* command, Arguments& a, const std::string& by_default) {
  return command->add_flag_callback(
      "--sketch", [&a] { a.settings["sketch"] = "true"; },
      "Store a small sketch of each tensor" + by_default);
}

void add_forward_only_option(CLI::App* command, Arguments& a) {
  command->add_flag_callback(
      "--forward-only", [&a] { a.settings["forward-only"] = "true"; },
      "The job trains nothing: trace all its calls of the model as one step");
}

void add_report_options(CLI::App* command, Arguments& a) {
  add_value(command, "--json", "FILE", a.reports.json, "Write all figures, for programs to read")
      ->group("Reports");
  add_value(command, "--junit", "FILE", a.reports.junit,
            "Write a test case for each candidate, for CI")
      ->group("Reports");
  add_value(command, "--markdown", "FILE", a.reports.markdown,
            "Write a summary, for a pull request")
      ->group("Reports");
  add_value(command, "--html", "FILE", a.reports.html,
            "Write one page with plots, which works offline")
      ->group("Reports");
}

void add_verdict_options(CLI::App* command, Arguments& a) {
  add_rules_option(command, a);
  add_value(command, "--write-rules", "FILE", a.rules_to_write,
            "Save how a port's weights are made of the reference's, in a new file");
  add_setting(command, a, "step-offset", "N",
              "The candidate resumes from a checkpoint, at the reference's step N");
  add_setting(command, a, "false-alarm-rate", "RATE",
              "How often a correct run may fail (default: 0.1%)");
  add_report_options(command, a);
}

CLI::App* add_check(CLI::App& app, Arguments& a) {
  auto* check =
      app.add_subcommand("check", "Run a trusted job and a job to check, and compare their steps");
  add_value(check, "NAME", "", a.names, "Check only these candidates of ttrace.yaml");
  add_value(check, "--config", "FILE", a.config, "Read this file (default: ttrace.yaml)");
  add_value(check, "--reference", "CMD", a.reference,
            "The trusted job's shell command, in place of a file");
  add_value(check, "--candidate", "CMD", a.candidate, "The shell command of the job to check");
  add_setting(check, a, "dir", "DIR", "Where to keep traces and logs (default: ttrace-runs)");
  add_setting(check, a, "steps", "A:B",
              "Trace steps A to B - 1 (default: up to the second with a learning rate above 0)");
  add_exact_option(check, a);
  add_forward_only_option(check, a);
  check
      ->add_flag_callback(
          "--no-sketch", [&a] { a.settings["sketch"] = "false"; },
          "Store whole tensors, however large")
      ->excludes(add_sketch_option(check, a, " (default: if a step would take over 1 GB)"));
  add_setting(check, a, "timeout", "TIME", "The limit for each job, as 90s or 10m (default: 1h)");
  add_setting(check, a, "total-timeout", "TIME", "The limit for all jobs together");
  add_setting(check, a, "max-jobs", "N", "Launch at most this many jobs");
  add_value(check, "--depends-on", "PATH", a.depends_on,
            "Reuse a kept reference while this is unchanged; may repeat");
  add_value(check, "--versions", "CMD", a.versions,
            "A command that prints the reference's library versions; a change prevents reuse");
  check->add_flag("--no-reuse", a.no_reuse, "Record the reference even if one was kept");
  check->add_flag_callback(
      "--calibrate", [&a] { a.settings["calibrate"] = "true"; },
      "Measure the reference's round-off, even if that cannot change the verdict");
  check->add_flag_callback(
      "--no-calibrate", [&a] { a.settings["calibrate"] = "false"; },
      "Never measure the reference's round-off; thresholds are then wider");
  check->add_flag_callback(
      "--no-narrow", [&a] { a.settings["narrow"] = "false"; },
      "Launch no more jobs to find the op and the line");
  add_verdict_options(check, a);
  check->footer(R"(A ttrace.yaml:
  reference:
    command: python train.py
    depends-on: [train.py]
  candidates:
    two-ranks: torchrun --standalone --nproc-per-node 2 train.py

Examples:
  ttrace check --html report.html
  ttrace check two-ranks --timeout 10m
  ttrace check --reference 'python train.py' --candidate 'torchrun --standalone --nproc-per-node 2 train.py'
)");
  return check;
}

CLI::App* add_record(CLI::App& app, Arguments& a) {
  auto* record = app.add_subcommand("record", "Run one job, and store its trace");
  add_value(record, "DIR", "", a.folder, "The trace's folder")->required();
  add_value(record, "COMMAND", "", a.command, "The launcher and its arguments, after --")
      ->required();
  add_setting(record, a, "steps", "A:B", "Trace steps A to B - 1 (default: 0:2)");
  add_setting(record, a, "timeout", "TIME", "The limit for each run of the job, as 90s or 10m");
  add_exact_option(record, a);
  add_forward_only_option(record, a);
  add_sketch_option(record, a, "");
  add_value(record, "--whole", "MODULE", a.whole, "Do not sketch this module; may repeat");
  record->add_flag("--keep-weights", a.keep_weights,
                   "Do not sketch the starting weights, so that --weights-from can load them");
  auto* calibrate = record
                        ->add_flag("--calibrate", a.record.calibrate,
                                   "Run it four more times with jitter, to measure its round-off")
                        ->excludes("--exact");
  record
      ->add_flag("--calibrate-isolation", a.record.calibrate_isolation,
                 "Run it twice more, for candidates that are recorded with --isolate")
      ->needs(calibrate);
  record->add_flag("--no-dropout", a.no_dropout,
                   "Turn dropout off, as its masks differ between layouts");
  add_value(record, "--weights-from", "REFERENCE", a.reference, "Start from this trace's weights");
  auto* isolate = add_value(record, "--isolate", "REFERENCE", a.isolate,
                            "Feed every module this trace's tensors, so that errors cannot travel")
                      ->excludes(calibrate);
  add_value(record, "--routing-from", "REFERENCE", a.routing, "Replay this trace's top-k choices")
      ->excludes(calibrate, isolate);
  add_value(record, "--ops", "MODULE", a.ops,
            "Also record each op of this module; may repeat; <model> is the root");
  add_rules_option(record, a);
  record->add_flag("--overwrite", a.overwrite,
                   "Replace a trace that the folder holds; other files stay");
  record->footer(R"(Examples:
  ttrace record --calibrate runs/one -- python train.py
  ttrace record runs/two -- torchrun --standalone --nproc-per-node 2 train.py
)");
  return record;
}

CLI::App* add_compare(CLI::App& app, Arguments& a) {
  auto* compare = app.add_subcommand("compare", "Compare two stored traces");
  add_value(compare, "REFERENCE", "", a.reference, "The trusted trace")->required();
  add_value(compare, "CANDIDATE", "", a.candidate, "The trace to check")->required();
  add_setting(compare, a, "steps", "A:B",
              "Compare steps A to B - 1 (default: all of the reference's)");
  add_value(compare, "--threads", "N", a.threads,
            "How many threads read (default: a core each, up to 16; under mpirun, 1)")
      ->check(CLI::Range(1, 1024).description(""));
  compare->add_flag_callback(
      "--mpi", [&a] { a.mpi = true; }, "Share the work between MPI ranks (default under mpirun)");
  compare->add_flag_callback(
      "--no-mpi", [&a] { a.mpi = false; }, "Work alone, as when only one rank's script calls this");
  add_verdict_options(compare, a);
  compare->footer(R"(Examples:
  ttrace compare runs/one runs/two
  ttrace compare runs/one runs/two --steps 0:1 --json report.json --html report.html
  mpirun -n 8 ttrace compare runs/one runs/two
)");
  return compare;
}

CLI::App* add_audit(CLI::App& app, Arguments& a) {
  auto* audit = app.add_subcommand("audit", "Look for bugs in one run, with no reference");
  add_value(audit, "JOB", "", a.command,
            "A trace's folder; or after --, the launcher and its arguments")
      ->required();
  add_setting(audit, a, "dir", "DIR", "Where to keep traces and logs (default: ttrace-runs)");
  add_setting(audit, a, "steps", "A:B",
              "Trace steps A to B - 1 (default: up to the second with a learning rate above 0)");
  audit->add_flag_callback(
      "--exact", [&a] { a.settings["exact"] = "true"; },
      "Also test the gradients against a finite difference, and rank the ops that lose digits");
  add_forward_only_option(audit, a);
  add_setting(audit, a, "timeout", "TIME", "The limit for each job, as 90s or 10m (default: 1h)");
  audit->add_flag_callback(
      "--no-narrow", [&a] { a.settings["narrow"] = "false"; },
      "Launch no job to name the wrong weight");
  add_rules_option(audit, a);
  add_report_options(audit, a);
  audit->footer(R"(Examples:
  ttrace audit -- torchrun --standalone --nproc-per-node 2 train.py
  ttrace audit runs/two
)");
  return audit;
}

CLI::App* add_show(CLI::App& app, Arguments& a) {
  auto* show = app.add_subcommand("show", "List what a trace holds, or a tensor's statistics");
  add_value(show, "DIR", "", a.folder, "The trace's folder")->required();
  add_value(show, "PATTERN", "", a.pattern, "List only these modules or tensors");
  add_setting(show, a, "steps", "A:B", "Only steps A to B - 1");
  show->add_flag("--stats", a.statistics, "Print statistics, also for more than one tensor");
  add_value(show, "--reference", "DIR", a.reference, "Infer undeclared layouts against this trace");
  add_rules_option(show, a);
  show->footer(R"(Examples:
  ttrace show runs/two
  ttrace show runs/two '*:gradient' --steps 0:1
  ttrace show runs/two head.weight:gradient
)");
  return show;
}

CLI::App* add_verify(CLI::App& app, Arguments& a) {
  auto* verify = app.add_subcommand("verify", "Check that a trace is whole and undamaged");
  add_value(verify, "DIR", "", a.folder, "The trace's folder")->required();
  verify->footer(R"(Examples:
  ttrace verify runs/one
)");
  return verify;
}

/// An unknown word is reported first, since it usually causes the parser's other errors.
Problem usage_error(const CLI::App& app, const CLI::ParseError& error) {
  const auto chosen = app.get_subcommands();
  const CLI::App& command = chosen.empty() ? app : *chosen.front();
  const std::string title = chosen.empty() ? "ttrace" : "ttrace " + command.get_name();
  const std::string help = fmt::format("see `{} --help`", title);
  auto unknown = app.remaining(true);
  std::erase(unknown, "--");
  if (unknown.empty()) return {error.what(), {}, help};
  const std::string word = unknown.front().substr(0, unknown.front().find('='));
  std::vector<std::string> known;
  if (!word.starts_with('-')) {
    if (!chosen.empty()) return {fmt::format("`{}` takes no argument '{}'", title, word), {}, help};
    for (const CLI::App* other : app.get_subcommands({})) known.push_back(other->get_name());
    return {fmt::format("'{}' is no command of ttrace", word), {}, suggest(word, known)};
  }
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  const auto close = closest_name(word, known);
  if (close == word)
    return {fmt::format("'{}' stands before the command", word), {}, "move it after"};
  std::string advice = close ? fmt::format("did you mean '{}'?", *close) : help;
  if (!close && (command.get_name() == "record" || command.get_name() == "audit"))
    advice = "put -- before the job's command, or " + help;
  return {fmt::format("`{}` has no option '{}'", title, word), {}, advice};
}

/// A usage error must not leave an earlier verdict in a report file. The parser may have stopped
/// before it filled in the arguments, so this reads its raw results.
void invalidate_reports(const CLI::App& app) {
  for (const CLI::App* command : app.get_subcommands()) {
    const auto typed = [&](const std::string& name) {
      const CLI::Option* option = command->get_option_no_throw(name);
      return option == nullptr || option->results().empty() ? "" : option->results().back();
    };
    const ReportFiles files{typed("--json"), typed("--junit"), typed("--markdown"),
                            typed("--html")};
    files.safe_to_replace().write_placeholders(false, {typed("--config"), typed("--rules")});
  }
}

int run(int argc, char** argv) {
  Arguments a;
  const std::span words(argv, static_cast<std::size_t>(argc));
  a.has_dashes = std::ranges::count(words, std::string_view("--")) > 0;
  CLI::App app(
      "Finds silent bugs in training: checks a step against a trusted one, or audits it alone.",
      "ttrace");
  app.set_version_flag("--version", "ttrace " TTRACE_VERSION);
  app.require_subcommand(0, 1);
  const std::pair<CLI::App*, int (*)(const Arguments&)> commands[] = {
      {add_check(app, a), run_check},     {add_record(app, a), run_record},
      {add_compare(app, a), run_compare}, {add_audit(app, a), run_audit},
      {add_show(app, a), run_show},       {add_verify(app, a), run_verify}};
  app.footer(R"(Examples:
  ttrace check --reference 'python train.py' --candidate 'torchrun --standalone --nproc-per-node 2 train.py'
  ttrace check --help

Exit status: 0 if nothing is wrong, 1 if a bug was found, 2 if ttrace could not tell.
)");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    Problem problem = usage_error(app, error);
    try {
      invalidate_reports(app);
    } catch (const Error& failure) {
      problem.evidence.push_back("also, " + failure.problem().summary);
    }
    throw Error(std::move(problem));
  }
  for (const auto& [command, action] : commands) {
    if (command->parsed()) return action(a);
  }
  fmt::print(stderr, "{}", app.help());
  return kCannotCompare;
}

}  // namespace
}  // namespace ttrace

int main(int argc, char** argv) {
  ttrace::Problem problem;
  try {
    return ttrace::run(argc, argv);
  } catch (const ttrace::Error& error) {
    problem = error.problem();
  } catch (const std::exception& error) {
    problem.summary = error.what();
  }
  std::ignore = std::fprintf(stderr, "error: %s", ttrace::to_text(problem).c_str());
  return ttrace::kCannotCompare;
}
