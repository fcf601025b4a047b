// Python bindings for the prober. _probe.pyi has the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "prober.h"

namespace py = pybind11;
using namespace ibsync;
using namespace py::literals;

PYBIND11_MODULE(_probe, module) {
  py::module_::import("ibsync.engine._native");  // It defines Channel.
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Prober::Reach>(module, "Reach")
      .def_readonly("unicast", &Prober::Reach::unicast)
      .def_readonly("multicast", &Prober::Reach::multicast);

  py::class_<Prober::Traffic>(module, "Traffic")
      .def(py::init<size_t, uint32_t, Nanoseconds, Nanoseconds, size_t, size_t>(),
           "datagram_bytes"_a, "window"_a, "timeout_ns"_a, "duration_ns"_a = 0, "messages"_a = 0,
           "message_datagrams"_a = 1);

  py::class_<Prober::Measurement>(module, "Measurement")
      .def_readonly("timed_out", &Prober::Measurement::timed_out)
      .def_readonly("sent", &Prober::Measurement::sent)
      .def_readonly("arrived", &Prober::Measurement::arrived)
      .def_readonly("elapsed_ns", &Prober::Measurement::elapsed_ns)
      .def_readonly("round_trip_ns", &Prober::Measurement::round_trip_ns)
      .def_readonly("posted_ns", &Prober::Measurement::posted_ns)
      .def_readonly("completed_ns", &Prober::Measurement::completed_ns);

  py::class_<Prober>(module, "Prober")
      .def(py::init<std::shared_ptr<Channel>, uint64_t, uint16_t>(), "channel"_a, "job"_a, "slot"_a)
      .def("set_peer", &Prober::set_peer, "slot"_a, "address"_a, WithoutGil())
      .def("ping", &Prober::ping, "to"_a, "size_bytes"_a, WithoutGil())
      .def("serve", &Prober::serve, "duration_ns"_a, WithoutGil())
      .def("measure", &Prober::measure, "to"_a, "traffic"_a, WithoutGil())
      .def("reached_by", &Prober::reached_by, py::return_value_policy::copy);
}
