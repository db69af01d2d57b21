#pragma once

#include <climits>
#include <functional>

#include "ttrace/compare.h"
#include "ttrace/quantities.h"
#include "ttrace/rules_file.h"

namespace ttrace {

/// A reference and the candidates to check against it, from ttrace.yaml and the options.
struct Gate {
  static constexpr Duration kDefaultTimeout = std::chrono::hours(1);

  struct Reference {
    std::string command;  ///< For `sh -c`.
    /// Files, folders and patterns. With none, no recording is kept for a later check.
    std::vector<std::string> depends_on;
    std::string versions;  ///< A command that prints the job's library versions.
    Duration timeout = kDefaultTimeout;
  };

  struct Candidate {
    std::string name;  ///< Empty with --candidate. Its traces then lie beside the reference's.
    std::string command;
    Duration timeout = kDefaultTimeout;
    bool audit = false;  ///< It is audited on its own, and not compared.
    bool calibrate = true;
    bool always_calibrate = false;  ///< Even where that cannot change the verdict.
    bool narrow = true;  ///< After a divergence, isolate the modules and look for the op.
    CompareOptions options;
  };

  Reference reference;
  std::vector<Candidate> candidates;
  std::filesystem::path folder = "ttrace-runs";
  std::optional<Steps> steps;  ///< By default the first two, and those at a learning rate of 0.
  bool exact = false;
  bool forward_only = false;
  Sketching sketching = Sketching::if_large;
  int max_jobs = INT_MAX;
  Duration total_timeout = kNoLimit;
  bool reuse = true;
};

/// Loads a rules file that a ttrace.yaml names.
using LoadRules = std::function<Rules(const std::filesystem::path&)>;

/// Reads a ttrace.yaml; docs/reference/gate.md has the format. Throws `Error`, with the line.
[[nodiscard]] Gate read_gate_file(const std::filesystem::path& path,
                                  const LoadRules& load = load_rules);
[[nodiscard]] Gate parse_gate(const std::string& text, const std::string& source,
                              const LoadRules& load);

/// Applies one of that file's plain keys, such as "timeout", to the gate and to all its jobs. The
/// option of the same name does the same. Throws `Error`.
void apply_setting(Gate& gate, const std::string& key, const std::string& text,
                   const LoadRules& load = load_rules);

/// Keeps the candidates that the names or patterns select. Throws `Error` if one selects none.
void select_candidates(Gate& gate, const std::vector<std::string>& patterns);

}  // namespace ttrace
