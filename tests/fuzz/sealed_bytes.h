#pragma once

#include <filesystem>
#include <vector>

#include "choices.h"

namespace ttrace::fuzz {

/// A step's file as bytes. Edits reach the parsers, because the checksums are made right again.
class StepBytes {
 public:
  explicit StepBytes(const std::filesystem::path& path);

  /// Overwrites a few bytes of one of HDF5's structures, or of a table.
  void edit(Choices& choices);
  [[nodiscard]] std::string sealed() const;

 private:
  struct Sealed {
    std::size_t begin = 0;
    std::size_t size = 0;
    std::size_t seal = 0;  ///< Where its checksum is.
  };

  void find_structures();

  std::string bytes_;
  std::vector<Sealed> tables_;
  std::vector<Sealed> structures_;
};

/// Replaces values in a run.json or a calibration.json, and makes its checksum right again.
[[nodiscard]] std::string edited_json(std::string text, Choices& choices);

}  // namespace ttrace::fuzz
