#pragma once

#include <hdf5.h>

#include <span>

#include "ttrace/record.h"

namespace ttrace {

/// Writes all of a step's file but the tensors' values. Throws `hdf5::Failure`, or `Error` for what
/// no reader would take.
void write_step_tables(hid_t file, const Header& header, std::span<const Call> calls,
                       std::span<const Record> records);

}  // namespace ttrace
