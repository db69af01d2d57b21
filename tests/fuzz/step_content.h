#pragma once

#include <filesystem>

#include "choices.h"
#include "ttrace/record.h"

namespace ttrace::fuzz {

/// What a step's file says, to be edited and written anew with every checksum right.
class StepContent {
 public:
  explicit StepContent(const std::filesystem::path& path);

  /// Changes, adds or removes one tensor, call or fact.
  void edit(Choices& choices);
  /// Throws `Error` if the writer refuses.
  void write(const std::filesystem::path& path) const;

 private:
  struct Stored {
    Record record;
    std::string values;
  };

  void edit_header(Choices& choices);
  void edit_call(Choices& choices);
  void edit_tensor(Choices& choices);

  Header header_;
  std::vector<Call> calls_;
  std::vector<Stored> tensors_;
};

}  // namespace ttrace::fuzz
