#pragma once

#include "console.h"
#include "ttrace/launcher.h"

namespace ttrace {

/// Runs each job as a child process, and shows progress on standard error.
class ProcessLauncher final : public Launcher {
 public:
  ~ProcessLauncher() override { status_.clear(); }

  /// No process of the job is left afterwards, except what a successful job on our terminal chose
  /// to leave. A signal that ends this program ends the job first.
  [[nodiscard]] JobResult run(const Job& job) override;
  void set_status(const std::string& text) override { status_.set(text); }
  void print(const std::string& text) override;

  /// Builds the capture code for the user's torch if need be, so that no rank has to.
  void build_capture();

 private:
  StatusLine status_;
};

}  // namespace ttrace
