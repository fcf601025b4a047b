// The Python face of the engine. _native.pyi has the signatures.
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "async/bindings/python_channel.h"
#include "async/io/detours.h"
#include "async/io/engine.h"
#include "async/io/sealed_channel.h"
#include "async/io/splice.h"
#include "async/io/tcp_fallback.h"
#include "async/io/udp.h"

namespace py = pybind11;
using namespace ibsync;
using namespace py::literals;

namespace ibsync {
void bind_merge(py::module_& module);  // In merge_bindings.cpp.
void bind_raw(py::module_& module);    // In raw_bindings.cpp.
void bind_scan(py::module_& module);   // In scan_bindings.cpp.
}  // namespace ibsync

namespace {

using Floats = py::array_t<float, py::array::c_style>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Runs call(values) without the GIL, on an array that must have `count` floats.
template <class Call>
auto on_floats(Floats& array, uint64_t count, Call call) {
  if (uint64_t(array.size()) != count) throw std::invalid_argument("the array has another size");
  float* values = array.mutable_data();
  py::gil_scoped_release released;
  return call(values);
}

void bind_buffer(py::module_& module) {
  py::class_<Buffer, std::shared_ptr<Buffer>>(module, "Buffer")
      .def(py::init<uint64_t, uint32_t, uint32_t, bool, bool>(), "floats"_a, "chunk_floats"_a,
           "rails"_a, py::kw_only(), "shared"_a = false, "sparse"_a = false)
      .def_static("attach", [](std::vector<int> fds) { return std::make_shared<Buffer>(fds); })
      .def_property_readonly("fds", &Buffer::fds)
      .def_property_readonly("floats", &Buffer::floats)
      .def_property_readonly("tickets", [](Buffer& self) { return self.control().tickets.load(); })
      .def_property_readonly("settled", &Buffer::settled)
      .def_property(
          "solvers", [](Buffer& self) { return self.control().solvers.load(); },
          [](Buffer& self, uint32_t solvers) {
            self.control().solvers = solvers;
            ++self.control().roster;
          })
      .def_property_readonly("roster", [](Buffer& self) { return self.control().roster.load(); })
      .def_property(
          "step_ns", [](Buffer& self) { return self.control().step_ns.load(); },
          [](Buffer& self, Nanoseconds step_ns) { self.control().step_ns = step_ns; })
      .def_property(
          "round_trip_ns", [](Buffer& self) { return self.control().round_trip_ns.load(); },
          [](Buffer& self, Nanoseconds time_ns) { self.control().round_trip_ns = time_ns; })
      .def_property(
          "alone", [](Buffer& self) { return self.control().alone.load(); },
          [](Buffer& self, bool alone) {
            self.control().alone = alone;
            self.announce_change();
            self.wake_sleepers();
          })
      .def("rail_chunks",
           [](Buffer& self, uint32_t rail) {
             const Range range = self.rail_chunks(rail);
             return std::pair(range.begin, range.end);
           })
      .def(
          "load",
          [](Buffer& self, Floats weights) {
            on_floats(weights, self.floats(), [&](float* values) { self.load(values); });
          },
          "weights"_a.noconvert())
      .def(
          "read",
          [](Buffer& self, Floats weights) {
            on_floats(weights, self.floats(), [&](float* values) { self.read(values); });
          },
          "weights"_a.noconvert())
      .def(
          "read_part",
          [](Buffer& self, Floats part, uint64_t start) {
            const uint64_t count = part.size();
            on_floats(part, count, [&](float* values) { self.read(values, start, count); });
          },
          "part"_a.noconvert(), "start"_a)
      .def(
          "assign",
          [](Buffer& self, Floats part, uint64_t start) {
            const uint64_t count = part.size();
            return on_floats(part, count,
                             [&](float* values) { return self.assign(values, start, count); });
          },
          "part"_a.noconvert(), "start"_a)
      .def("publish_alone", &Buffer::publish_alone, "start"_a, "count"_a, WithoutGil())
      .def("flush", &Buffer::flush, "ticket"_a)
      .def("wait_settled", &Buffer::wait_settled, "ticket"_a, "timeout_ns"_a, WithoutGil());
}

void bind_status(py::module_& module) {
  py::class_<Link>(module, "Link")
      .def_readonly("slot", &Link::slot)
      .def_readonly("heard", &Link::heard)
      .def_readonly("reached", &Link::reached)
      .def_readonly("multicast", &Link::multicast)
      .def_readonly("silent_ns", &Link::silent_ns)
      .def_readonly("round_trip_ns", &Link::round_trip_ns)
      .def_readonly("window", &Link::window);

  py::class_<Status>(module, "Status")
      .def_readonly("epoch", &Status::epoch)
      .def_readonly("has_weights", &Status::has_weights)
      .def_readonly("drained", &Status::drained)
      .def_readonly("has_delivered_marked", &Status::has_delivered_marked)
      .def_readonly("chunks", &Status::chunks)
      .def_readonly("bits_per_weight", &Status::bits_per_weight)
      .def_readonly("links", &Status::links)
      .def_property_readonly("counters", [](const Status& self) {
        const Counters& all = self.counters;
        py::dict counters("deltas_applied"_a = all.deltas_applied, "lost"_a = all.lost,
                          "chunks_exchanged"_a = all.chunks_exchanged, "resent"_a = all.resent,
                          "repeats"_a = all.repeats, "stale"_a = all.stale,
                          "rejected"_a = all.rejected, "positions_taken"_a = all.positions_taken,
                          "chunks_sent"_a = all.chunks_sent);
        for (const auto& [name, traffic] : {std::pair("ucast", all.ucast), {"mcast", all.mcast}}) {
          const std::string prefix = name;
          counters[py::str(prefix + "_sent")] = traffic.sent;
          counters[py::str(prefix + "_sent_bytes")] = traffic.sent_bytes;
          counters[py::str(prefix + "_received")] = traffic.received;
          counters[py::str(prefix + "_received_bytes")] = traffic.received_bytes;
        }
        return counters;
      });
}

void bind_core(py::module_& module) {
  py::enum_<Wire>(module, "Wire")
      .value("AUTO", Wire::kAuto)
      .value("FP32", Wire::kFloat32)
      .value("BF16", Wire::kBf16)
      .value("INT8", Wire::kInt8)
      .value("INT4", Wire::kInt4)
      .value("SPARSE", Wire::kSparse);

  py::class_<Identity>(module, "Identity")
      .def(py::init<uint64_t, uint16_t, uint32_t, uint32_t, uint32_t, bool, bool, Wire>(), "job"_a,
           "slot"_a, "incarnation"_a, "slots"_a, "datagram_bytes"_a, "seeded"_a, "multicast"_a,
           "wire"_a = Wire::kFloat32);

  using Row = std::tuple<uint16_t, uint32_t, uint32_t, uint32_t>;
  py::class_<Epoch>(module, "Epoch")
      .def(py::init([](uint32_t number, const std::vector<Row>& rows, uint32_t receive_capacity,
                       uint32_t first_sequence) {
             Epoch epoch{number, {}, receive_capacity, first_sequence};
             for (const auto& [slot, incarnation, begin, end] : rows) {
               epoch.members.push_back({slot, incarnation, {begin, end}});
             }
             return epoch;
           }),
           "number"_a, "members"_a, "receive_capacity"_a, "first_sequence"_a = 0);

  py::class_<Core>(module, "Core")
      .def(py::init<std::shared_ptr<Buffer>, uint32_t, Identity>(), "buffer"_a, "rail"_a,
           "identity"_a)
      .def("begin_epoch", &Core::begin_epoch)
      .def("retire", &Core::retire)
      .def("mark_positions", &Core::mark_positions)
      .def("status", &Core::status)
      .def("receive",
           [](Core& self, std::string_view datagram, Nanoseconds now_ns) {
             self.receive({reinterpret_cast<const uint8_t*>(datagram.data()), datagram.size()},
                          now_ns);
           })
      .def("poll", [](Core& self, Nanoseconds now_ns) {
        const Nanoseconds deadline_ns = self.poll(now_ns);
        return py::make_tuple(PythonChannel::to_python(self.outbox()), deadline_ns);
      });
}

void bind_engine(py::module_& module) {
  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel");
  py::class_<UdpChannel, Channel, std::shared_ptr<UdpChannel>>(module, "UdpChannel")
      .def(py::init<int, int, const std::string&, uint16_t>(), "ucast_fd"_a, "mcast_fd"_a,
           "group"_a, "slot"_a);
  py::class_<PythonChannel, Channel, std::shared_ptr<PythonChannel>>(module, "PythonChannel")
      .def(py::init<py::object>());
  py::class_<TcpFallback, Channel, std::shared_ptr<TcpFallback>>(module, "TcpFallback")
      .def(py::init<std::shared_ptr<Channel>>())
      .def("add_stream", &TcpFallback::add_stream, WithoutGil())
      .def("close_streams", &TcpFallback::close_streams, WithoutGil())
      .def("streams", &TcpFallback::streams, WithoutGil());
  py::class_<Detours, std::shared_ptr<Detours>>(module, "Detours")
      .def(py::init<std::shared_ptr<Buffer>, uint32_t, Nanoseconds>())
      .def("carriers", &Detours::carriers)
      .def("failure", &Detours::failure);
  py::class_<DetourChannel, Channel, std::shared_ptr<DetourChannel>>(module, "DetourChannel")
      .def(py::init<std::shared_ptr<Channel>, std::shared_ptr<Detours>, uint32_t, Identity>());
  py::class_<Splice>(module, "Splice")
      .def(py::init<int, int>())
      .def_property_readonly("has_ended", &Splice::has_ended);
  py::class_<Cipher>(module, "Cipher")
      .def(py::init([](uintptr_t encrypt, uintptr_t decrypt, size_t tag_bytes) {
        return Cipher{reinterpret_cast<Cipher::Encrypt*>(encrypt),
                      reinterpret_cast<Cipher::Decrypt*>(decrypt), tag_bytes};
      }));
  py::class_<VectorCipher>(module, "VectorCipher")
      .def(py::init([](uintptr_t begin, uintptr_t update, uintptr_t finish, uintptr_t decrypt,
                       size_t state_bytes) {
        if (state_bytes > VectorCipher::kMostStateBytes) {
          throw std::invalid_argument("the cipher's state is too large");
        }
        return VectorCipher{reinterpret_cast<VectorCipher::Begin*>(begin),
                            reinterpret_cast<VectorCipher::Update*>(update),
                            reinterpret_cast<VectorCipher::Finish*>(finish),
                            reinterpret_cast<VectorCipher::Decrypt*>(decrypt)};
      }));
  py::class_<Ciphers>(module, "Ciphers")
      .def(py::init<std::vector<VectorCipher>, std::array<Cipher, 2>>());
  module.def("vector_aes_bits", &vector_aes_bits);
  py::class_<Keyring, std::shared_ptr<Keyring>>(module, "Keyring")
      .def(py::init<std::optional<Ciphers>, uint32_t, std::string_view>())
      .def_readonly_static("CREDENTIAL_BYTES", &Keyring::kCredentialBytes)
      .def_property_readonly("overhead_bytes", &Keyring::overhead_bytes);
  py::class_<SealedChannel, Channel, std::shared_ptr<SealedChannel>>(module, "SealedChannel")
      .def(py::init<std::shared_ptr<Channel>, std::shared_ptr<Keyring>, uint16_t>());

  // The thread may be waiting for the GIL, so whoever waits for the thread lets go of it.
  py::class_<Engine>(module, "Engine", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<std::shared_ptr<Buffer>, uint32_t, Identity, std::shared_ptr<Channel>>(),
           "buffer"_a, "rail"_a, "identity"_a, "channel"_a)
      .def("begin_epoch", &Engine::begin_epoch, WithoutGil())
      .def("retire", &Engine::retire, WithoutGil())
      .def("mark_positions", &Engine::mark_positions, WithoutGil())
      .def("stand_still", &Engine::stand_still, WithoutGil())
      .def("status", &Engine::status, WithoutGil())
      .def("stop", &Engine::stop, WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("EVERYONE") = kEveryone;
  module.attr("MAX_RAILS") = kMaxRails;
  module.def(
      "chunk_floats",
      [](int64_t datagram_bytes, uint32_t slots, int64_t floats) {
        const int64_t fitting = (datagram_bytes - Core::head_bytes(slots)) / int(sizeof(float));
        const int64_t needed = std::max<int64_t>(floats, 1) + kChunkAlignFloats - 1;
        return std::clamp<int64_t>(fitting, 0, needed) / kChunkAlignFloats * kChunkAlignFloats;
      },
      "datagram_bytes"_a, "slots"_a, "floats"_a);
  bind_buffer(module);
  bind_merge(module);
  bind_status(module);
  bind_core(module);
  bind_engine(module);
  bind_raw(module);
  bind_scan(module);
}
