#pragma once

#include <filesystem>
#include <functional>
#include <vector>

namespace ttrace {

/// The files in a folder that a new trace would replace. Throws `Error` if one of them is named
/// like a trace's file, but nothing shows that ttrace wrote it.
[[nodiscard]] std::vector<std::filesystem::path> trace_files(const std::filesystem::path& folder);

[[nodiscard]] bool has_steps(const std::filesystem::path& folder);

/// Removes all of `trace_files`, or throws before it removes any.
void remove_trace_files(const std::filesystem::path& folder);

/// Runs a cleanup at the end of its scope. A cleanup that fails only leaves files behind.
class Cleanup {
 public:
  explicit Cleanup(std::function<void()> action) : action_(std::move(action)) {}
  Cleanup(const Cleanup&) = delete;
  Cleanup& operator=(const Cleanup&) = delete;
  ~Cleanup();

 private:
  std::function<void()> action_;
};

/// Creates a folder, and keeps other recordings out of it until the result is destroyed. Without a
/// lock, a job that has not reached its first step would look like one that failed. Not every file
/// system can lock, least of all between nodes. Throws `Error`.
[[nodiscard]] Cleanup lock_folder(const std::filesystem::path& folder);

/// Removes what a failed job left, and a trace only with `overwrite`. Throws `Error`.
void clear_folder(const std::filesystem::path& folder, bool overwrite);

}  // namespace ttrace
