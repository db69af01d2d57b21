#pragma once

#include <cstdint>
#include <string_view>

/// What the fuzzers run, and the tests with seeded inputs. Each target may accept or refuse its
/// input. Any other end, such as an exception that is no `Error`, is a bug.
namespace ttrace::fuzz {

/// Gives a text to the loaders of rules and of ttrace.yaml. Says whether either accepts it.
bool yaml_target(std::string_view text);

/// Takes its input as a list of edits to a stored pair of traces, makes them, and reads the result.
/// Says whether the comparison came to a verdict.
bool trace_target(std::string_view edits);

}  // namespace ttrace::fuzz
