// Python bindings for reliable connections. _collective_verbs.pyi has the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "collective/os_error.h"
#include "rc_link.h"
#include "writer.h"

namespace py = pybind11;
using namespace ibsync::collective;

PYBIND11_MODULE(_collective_verbs, module) {
  py::module_::import("ibsync.engine._collective");  // It defines Link.
  translate_system_errors();
  const py::call_guard<py::gil_scoped_release> released;

  py::class_<Port, std::shared_ptr<Port>>(module, "Port")
      .def(py::init([](const std::string& device, uint8_t port, uint8_t gid_index, uint8_t sl,
                       uint8_t traffic_class, uint16_t pkey_index) {
        return std::make_shared<Port>(
            ibsync::Addressing{device, port, gid_index, sl, traffic_class, pkey_index});
      }))
      .def("has_reliable_connections", &Port::has_reliable_connections);

  py::class_<Connection>(module, "Connection")
      .def_property_readonly("address", [](Connection& self) { return py::bytes(self.address()); })
      .def("connect", &Connection::connect, released);

  py::class_<RcLink, Link, std::shared_ptr<RcLink>>(module, "RcLink")
      .def(py::init<std::shared_ptr<Port>, size_t>())
      .def_static("memory_bytes", &RcLink::memory_bytes)
      .def_readonly("connection", &RcLink::connection);

  py::class_<Writer>(module, "Writer")
      .def(py::init<std::shared_ptr<Port>, size_t, uint32_t>())
      .def_readonly("connection", &Writer::connection)
      .def("send", &Writer::send, released);
}
