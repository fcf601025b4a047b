// The Python face of the links over verbs. _collective_verbs.pyi has the signatures.
#include <pybind11/pybind11.h>

#include "collective/os_error.h"
#include "rc_link.h"

namespace py = pybind11;
using namespace ibsync::collective;

PYBIND11_MODULE(_collective_verbs, module) {
  py::module_::import("ibsync.engine._collective");  // It defines Link.
  translate_system_errors();

  py::class_<Port, std::shared_ptr<Port>>(module, "Port")
      .def(py::init<const std::string&, uint8_t, uint8_t, uint8_t, uint16_t>());

  py::class_<RcLink, Link, std::shared_ptr<RcLink>>(module, "RcLink")
      .def(py::init<std::shared_ptr<Port>, size_t>())
      .def_static("memory_bytes", &RcLink::memory_bytes)
      .def_property_readonly("address", [](RcLink& self) { return py::bytes(self.address()); })
      .def("connect", &RcLink::connect, py::call_guard<py::gil_scoped_release>());
}
