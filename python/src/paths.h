#pragma once

#include <pybind11/pybind11.h>

#include <filesystem>

/// Paths to and from Python. The pybind11 of torch 2.7 lacks its own header for this.
template <>
struct pybind11::detail::type_caster<std::filesystem::path> {
  PYBIND11_TYPE_CASTER(std::filesystem::path, const_name("os.PathLike"));

  bool load(handle source, bool /*convert*/) {
    PyObject* encoded = nullptr;
    if (PyUnicode_FSConverter(source.ptr(), static_cast<void*>(&encoded)) == 0) {
      PyErr_Clear();
      return false;
    }
    value = std::string(reinterpret_steal<bytes>(encoded));
    return true;
  }

  static handle cast(const std::filesystem::path& path, return_value_policy /*policy*/,
                     handle /*parent*/) {
    const object text = module_::import("os").attr("fsdecode")(bytes(path.string()));
    return module_::import("pathlib").attr("Path")(text).release();
  }
};
