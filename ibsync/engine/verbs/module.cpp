// Python bindings for the verbs channel. _verbs.pyi has the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <system_error>

#include "ib_channel.h"

namespace py = pybind11;
using namespace ibsync;
using namespace py::literals;

PYBIND11_MODULE(_verbs, module) {
  py::module_::import("ibsync.engine._native");  // It defines Channel.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
    }
  });

  module.def("forks_are_safe", [] { return ibv_is_fork_initialized() == IBV_FORK_UNNEEDED; });

  py::class_<IBChannel, Channel, std::shared_ptr<IBChannel>>(module, "IBChannel")
      .def(py::init([](const std::string& device, uint8_t port, uint8_t gid_index, uint8_t sl,
                       uint8_t traffic_class, uint16_t pkey_index, uint32_t receive_depth,
                       uint32_t send_depth, bool signals_all) {
             const Addressing where{device, port, gid_index, sl, traffic_class, pkey_index};
             return std::make_shared<IBChannel>(
                 IBChannel::Settings{where, receive_depth, send_depth, signals_all});
           }),
           "device"_a, "port"_a, "gid_index"_a, "sl"_a, "traffic_class"_a, "pkey_index"_a,
           "receive_depth"_a, "send_depth"_a, "signals_all"_a)
      .def("count_incidents", [](IBChannel& self) { return self.incidents().counts(); })
      .def("take_log_lines", [](IBChannel& self) { return self.incidents().take_lines(); })
      .def_property_readonly("qp_number", &IBChannel::qp_number)
      .def_property_readonly("mtu_bytes", &IBChannel::mtu_bytes)
      .def("join", &IBChannel::join, "local_ip"_a, "group_ip"_a, "timeout_ns"_a,
           py::call_guard<py::gil_scoped_release>());
}
