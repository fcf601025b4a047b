// Python bindings for the collectives. _collective.pyi has the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "communicator.h"
#include "datagram_mux.h"
#include "os_error.h"
#include "sealed_tcp_link.h"
#include "shm_link.h"
#include "striped_link.h"
#include "tcp_link.h"

namespace py = pybind11;
using namespace ibsync;
using namespace ibsync::collective;
using namespace py::literals;

namespace {

// Holds an object's contiguous memory. It asks for no format, so any type of element will do.
class Memory {
 public:
  Memory(py::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags)) throw py::error_already_set();
  }
  Memory(const Memory&) = delete;
  ~Memory() { PyBuffer_Release(&view_); }
  std::span<uint8_t> bytes() const { return {static_cast<uint8_t*>(view_.buf), size_t(view_.len)}; }

 private:
  Py_buffer view_;
};

using Place = std::optional<Slot>;
using StepFields = std::tuple<int, Place, Place, Place, std::vector<uint32_t>>;

std::shared_ptr<Plan> make_plan(const std::vector<StepFields>& fields, int next, int previous) {
  std::vector<Step> steps;
  for (const auto& [peer, source, target, addend, after] : fields) {
    steps.push_back({peer, source, target, addend, after});
  }
  return std::make_shared<Plan>(std::move(steps), next, previous);
}

Call make_call(std::shared_ptr<Plan> plan, const std::string& signature, const std::string& type,
               const std::string& operation, size_t chunk_bytes, size_t tile_bytes, size_t burst) {
  Call call{plan, {}, chunk_bytes, tile_bytes, burst, {}};
  if (!operation.empty()) call.arithmetic = find_arithmetic(type, operation);
  if ((plan->reduces && operation.empty()) || chunk_bytes % call.arithmetic.element_bytes ||
      !tile_bytes || tile_bytes % 64 || !burst || signature.size() > sizeof call.header.signature) {
    throw std::invalid_argument("the call is malformed");
  }
  std::ranges::copy(signature, call.header.signature);
  return call;
}

std::shared_ptr<StripedLink> make_striped(const std::vector<std::shared_ptr<Link>>& links,
                                          size_t home, size_t peer_home) {
  std::vector<std::shared_ptr<SlotLink>> lanes;
  for (const auto& link : links) lanes.push_back(std::dynamic_pointer_cast<SlotLink>(link));
  return std::make_shared<StripedLink>(std::move(lanes), home, peer_home);
}

void run(Communicator& self, const Call& call, py::handle input, py::handle output,
         py::handle on_stall) {
  const Memory in(input, PyBUF_SIMPLE), out(output, PyBUF_WRITABLE);
  const py::gil_scoped_release released;
  self.run(call, in.bytes(), out.bytes(), [&](Nanoseconds time_ns, const std::vector<int>& peers) {
    const py::gil_scoped_acquire acquired;
    on_stall(double(time_ns) / kSecond, peers);  // Python handles its signals there.
  });
}

}  // namespace

PYBIND11_MODULE(_collective, module) {
  py::module_::import("ibsync.engine._native");  // It defines Channel.
  const py::call_guard<py::gil_scoped_release> released;
  py::register_local_exception<GroupFailure>(module, "GroupFailure");
  translate_system_errors();

  py::class_<Link, std::shared_ptr<Link>>(module, "Link");
  py::class_<TcpLink, Link, std::shared_ptr<TcpLink>>(module, "TcpLink").def(py::init<int>());
  py::class_<Records, std::shared_ptr<Records>>(module, "Records")
      .def(py::init<Cipher, std::string_view, std::string_view>());
  py::class_<SealedTcpLink, Link, std::shared_ptr<SealedTcpLink>>(module, "SealedTcpLink")
      .def(py::init<int, std::shared_ptr<Records>>());
  py::class_<ShmLink, Link, std::shared_ptr<ShmLink>>(module, "ShmLink")
      .def(py::init<int, int, int, int>())
      .def_static("memory_bytes", &ShmLink::memory_bytes);
  py::class_<StripedLink, Link, std::shared_ptr<StripedLink>>(module, "StripedLink")
      .def(py::init(&make_striped))
      .def("seal_with",
           [](StripedLink& self, std::shared_ptr<Records> with) { self.seal_with(with); });
  py::class_<DatagramMux>(module, "DatagramMux")
      .def(py::init<std::shared_ptr<Channel>, uint64_t, int, Nanoseconds>())
      .def("open_link", &DatagramMux::open_link)
      .def("stop", &DatagramMux::stop, released);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan").def(py::init(&make_plan));
  py::class_<Call>(module, "Call").def(py::init(&make_call));

  py::class_<Communicator>(module, "Communicator")
      .def(py::init<int, std::vector<std::string>, Nanoseconds>())
      .def("add_link", &Communicator::add_link)
      .def("run", &run)
      .def("set_spin", [](Communicator& self, Nanoseconds spin_ns) { self.spin_ns = spin_ns; })
      .def("abort", &Communicator::abort)
      .def("check", &Communicator::check)
      .def("close", &Communicator::close, released);
}
