// Makes std::system_error an OSError, in the module that calls this.
#pragma once

#include <pybind11/pybind11.h>

#include <system_error>

namespace ibsync::collective {

inline void translate_system_errors() {
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      const auto arguments = pybind11::make_tuple(error.code().value(), error.what());
      PyErr_SetObject(PyExc_OSError, arguments.ptr());
    }
  });
}

}  // namespace ibsync::collective
