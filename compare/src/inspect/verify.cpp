#include "ttrace/verify.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "trace_input.h"
#include "ttrace/missing_steps.h"
#include "ttrace/trace.h"

namespace ttrace {
namespace {

class Verifier {
 public:
  explicit Verifier(std::filesystem::path folder) : folder_(std::move(folder)) {}

  Verification run() {
    attempt([&] { plain_ = Calibration::load(folder_); });
    attempt([&] { isolated_ = Calibration::load(folder_, Calibration::Mode::isolated); });
    result_.calibrated = plain_.has_value();
    check_files();
    attempt([&] {
      const Trace trace(folder_);
      for (const int step : trace.steps()) attempt([&] { check_step(trace, step); });
      check_sequence(trace);
    });

    if (auto mark = incomplete_marker_problem(folder_))
      result_.problems.push_back(std::move(*mark));
    return std::move(result_);
  }

 private:
  template <typename Work>
  bool attempt(Work work) {
    try {
      work();
      return true;
    } catch (const Error& error) {
      if (reported_.insert(error.problem().summary).second)
        result_.problems.push_back(error.problem());
      return false;
    }
  }

  void check_files() {
    std::error_code ignored;  // Opening the trace says why.
    for (const std::filesystem::path& path : std::set<std::filesystem::path>(
             std::filesystem::directory_iterator(folder_, ignored), {})) {
      if (path.extension() != ".h5" || !is_trace_file(path.filename().string())) continue;
      if (!attempt([&] { TraceFile(path).verify(); })) damaged_.insert(path);
      ++result_.files;
    }
  }

  void check_step(const Trace& trace, int step) {
    const RunGraph graph(trace.open(step));
    for (const TraceFile& file : graph.files()) {
      if (damaged_.contains(file.path())) return;
      result_.bytes += std::filesystem::file_size(file.path());
    }
    result_.steps.push_back(step);
    result_.ranks = static_cast<int>(graph.files().size());
    for (const auto* calibration : {&plain_, &isolated_})
      expect_own_calibration(*calibration, folder_, graph);
  }

  /// A job may have had fewer steps than were asked for, but none can be missing before its last.
  void check_sequence(const Trace& trace) {
    const auto steps = trace.steps();
    const Steps asked = requested_steps(trace).value_or(Steps{steps.front(), steps.back() + 1});
    int last = steps.back();
    if (plain_ && !plain_->steps().empty()) last = std::max(last, plain_->steps().back());
    for (int step = std::min(asked.begin, steps.front()); step <= last; ++step) {
      if (std::ranges::binary_search(steps, step)) continue;
      throw Error(fmt::format("{} is incomplete: step {} is missing", folder_.string(), step),
                  {fmt::format("it has no file like {}", step_path("", step, 0).string())},
                  "copy the trace again, or record it anew");
    }
    if (last + 1 < asked.end) {
      result_.notes.push_back(
          Evidence{"fewer-steps", {{"begin", asked.begin}, {"end", asked.end}, {"last", last}}});
    }
  }

  std::filesystem::path folder_;
  std::optional<Calibration> plain_;
  std::optional<Calibration> isolated_;
  std::set<std::string> reported_;
  std::set<std::filesystem::path> damaged_;
  Verification result_;
};

}  // namespace

Verification verify_trace(const std::filesystem::path& folder) { return Verifier(folder).run(); }

}  // namespace ttrace
