#pragma once

#include "ttrace/leak.h"
#include "ttrace/lost_digits.h"
#include "ttrace/step_state.h"

/// Exact mode. Each floating-point storage gets a float64 *twin*. Every op and collective runs on
/// the twins, and the real tensor is its twin, rounded. docs/how-it-works/exact.md has the method.
///
/// The dispatcher is global, so this is too. All functions are thread-safe.
namespace ttrace::twins {

/// Turns twins on for the rest of the process, but not for its forked children. All ranks must do
/// so between the same two collectives. A second call does nothing.
void start(SourceLine source_line);

/// Inside a step, every tensor gets a twin. Outside, only what is computed from one does, so a
/// model's initialization and the loading of data give the numbers that they give in any run.
void set_inside_step(bool inside);
/// Does the work as if this thread were outside the step.
void outside_step(const std::function<void()>& work);

/// The tensor's twin, with its dtypes. A tensor that can have none is returned as it is.
[[nodiscard]] ExactValues values_of(const at::Tensor& tensor);

/// Calls `make`, which builds a tensor from Python's numbers, and gives the result these values.
[[nodiscard]] at::Tensor from_numbers(const std::function<at::Tensor()>& make,
                                      const std::function<at::Tensor()>& make_in_float64);

/// The tensor's rounded values are about to leave the dispatcher.
void note_export(const at::Tensor& tensor, Leak::Kind kind);
/// The caller takes the tensor's address. If it is then written, that line is the one to report.
void note_address_taken(const at::Tensor& tensor);

/// The first leak of each kind at each line, oldest first.
[[nodiscard]] std::vector<Leak> leaks();
/// The coarsest precision that the leaks since the last call have left.
[[nodiscard]] DType take_leaked_precision();

/// From now until `take_lost_digits`, each op also runs in the job's own dtypes.
void measure_digits(SourceLine source_line);
/// Names the module to which the ops that follow belong.
void set_current_module(std::string module);
/// The same in the backward pass, as the gradient of a module's output arrives.
void note_output_gradient(std::string module);
/// The ops that lost the most.
[[nodiscard]] std::vector<LostDigits> take_lost_digits();

}  // namespace ttrace::twins
