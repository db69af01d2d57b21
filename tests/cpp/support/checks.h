#pragma once

#include <gtest/gtest.h>

#include <string>

#include "ttrace/error.h"

namespace ttrace::test {

/// Whether the text is in the message. Shows the message if not.
inline testing::AssertionResult mentions(const std::string& message, const std::string& text) {
  if (message.find(text) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << text << "' is not in:\n" << message;
}

/// The message of the `Error` that `work` must throw.
template <typename Work>
std::string refusal(Work work) {
  try {
    static_cast<void>(work());
  } catch (const Error& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was refused";
  return {};
}

}  // namespace ttrace::test
