// Lets Python drive a channel itself, with no engine. _native.pyi has the signatures.
#include <pybind11/pybind11.h>

#include <memory>

#include "channel.h"

namespace py = pybind11;

namespace ibsync {
namespace {

struct BareChannel {
  std::shared_ptr<Channel> channel;
};

struct Collector : Receiver {
  py::list datagrams;

  void deliver(Bytes datagram) override {
    datagrams.append(py::bytes(reinterpret_cast<const char*>(datagram.data()), datagram.size()));
  }
};

}  // namespace

void bind_raw(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<BareChannel>(module, "BareChannel")
      .def(py::init<std::shared_ptr<Channel>>())
      .def(
          "set_peer",
          [](BareChannel& self, uint16_t slot, const std::string& route) {
            self.channel->set_peer(slot, route);
          },
          WithoutGil())
      .def(
          "send",
          [](BareChannel& self, int to, std::string_view data) {
            const Bytes body(reinterpret_cast<const uint8_t*>(data.data()), data.size());
            const Datagram datagram{to, {}, body};
            self.channel->send({&datagram, 1});
          },
          WithoutGil())
      .def("refusals",
           [](BareChannel& self) {
             const Refusals counts = self.channel->refusals();
             return py::make_tuple(counts.rejected, counts.stale);
           })
      .def("receive",
           [](BareChannel& self) {
             Collector collector;
             self.channel->receive(collector);
             return collector.datagrams;
           })
      .def(
          "wait",
          [](BareChannel& self, int doorbell_fd, Nanoseconds timeout_ns) {
            self.channel->wait(doorbell_fd, timeout_ns);
          },
          WithoutGil());
}

}  // namespace ibsync
