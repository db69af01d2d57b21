#pragma once

#include <map>

#include "ttrace/gate_file.h"
#include "ttrace/launcher.h"

namespace ttrace {

/// All that a recording of the reference is known to depend on: its command and the variables in
/// it, the steps, the declared files and the library versions.
class Fingerprint {
 public:
  /// Nothing if the libraries cannot be listed. `folder` takes the listing. Throws `Error`.
  [[nodiscard]] static std::optional<Fingerprint> take(const Gate& gate,
                                                       const std::filesystem::path& folder,
                                                       Launcher& launcher);

  /// One line for each part: a hash and its label. It reveals no variable's value.
  [[nodiscard]] std::string text() const;
  /// The first difference from an earlier `text`, such as "the file train.py changed".
  [[nodiscard]] std::string change_since(const std::string& earlier) const;
  /// Why this may not describe a trace that was made since it was taken, or nothing.
  [[nodiscard]] std::optional<std::string> why_stale(const Gate& gate,
                                                     const std::filesystem::path& trace) const;

 private:
  void add(const std::string& what, std::string_view value);
  void add_dependencies(const Gate& gate);
  bool add_libraries(const Gate& gate, const std::filesystem::path& log, Launcher& launcher);

  std::map<std::string, std::uint64_t> parts_;
  std::string listing_;  ///< The libraries, unless the user's `versions` command listed them.
};

}  // namespace ttrace
