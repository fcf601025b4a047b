// The Python face of the merge. _native.pyi has the signatures.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <variant>

#include "async/buffer/lanes.h"
#include "async/buffer/merge.h"

namespace py = pybind11;
using namespace py::literals;

namespace ibsync {
namespace {

// Made once, as a model may have thousands of tensors. Its maker keeps their memory alive.
struct Table {
  Segments segments;
};

using Floats = py::array_t<float, py::array::c_style>;
using Weights = std::variant<const Table*, Floats>;

// Runs call(segments) without the GIL.
template <class Call>
auto on_segments(const Merger& merger, Weights& weights, Call call) {
  Segments whole;
  const Segments* segments = &whole;
  if (Floats* array = std::get_if<Floats>(&weights)) {
    if (uint64_t(array->size()) != merger.floats()) {
      throw std::invalid_argument("the array has another size");
    }
    whole.push_back({0, merger.floats(), array->mutable_data(), Format::kFloat32});
  } else {
    segments = &std::get<const Table*>(weights)->segments;
  }
  py::gil_scoped_release released;
  return call(*segments);
}

}  // namespace

void bind_merge(py::module_& module) {
  module.attr("BLOCK_FLOATS") = kBlockFloats;
  module.def("record_stride", record_stride, "floats"_a);
  module.def(
      "limit_lanes", [](size_t lanes) { most_lanes = lanes; }, "lanes"_a);

  module.def(
      "add_delta",
      [](Buffer& buffer, Floats delta, uint64_t start) {
        const float* values = delta.data();
        const uint64_t count = delta.size();
        py::gil_scoped_release released;
        const Added added = add_delta(buffer, values, start, count);
        return std::pair(added.ticket, added.not_finite);
      },
      "buffer"_a, "delta"_a.noconvert(), "start"_a);

  py::enum_<Rule>(module, "Rule")
      .value("ADAPTIVE", Rule::kAdaptive)
      .value("MEAN", Rule::kMean)
      .value("SUM", Rule::kSum)
      .value("ALONE", Rule::kAlone);

  py::enum_<Format>(module, "Format")
      .value("FLOAT32", Format::kFloat32)
      .value("BFLOAT16", Format::kBfloat16)
      .value("FLOAT16", Format::kFloat16);

  using Row = std::tuple<uint64_t, uint64_t, uintptr_t, Format>;
  py::class_<Table>(module, "Segments")
      .def(py::init([](const std::vector<Row>& rows) {
        Table table;
        for (const auto& [start, count, address, format] : rows) {
          table.segments.push_back({start, count, reinterpret_cast<void*>(address), format});
        }
        return table;
      }))
      .def(
          "sample",
          [](const Table& self, uint64_t most) {
            const std::vector<float> values = sample(self.segments, most);
            return Floats(values.size(), values.data());
          },
          "most"_a);

  py::class_<Merger>(module, "Merger")
      .def(py::init<std::shared_ptr<Buffer>, std::vector<Merger::Span>>(), "buffer"_a, "averaged"_a)
      .def_property_readonly("ticket", &Merger::ticket)
      .def_property_readonly(
          "base",
          [](py::object self) {
            const Merger& merger = self.cast<const Merger&>();
            return Floats(merger.floats(), merger.base(), self);
          })
      .def_property_readonly(
          "record",
          [](py::object self) {
            const std::vector<float>& record = self.cast<const Merger&>().record();
            return Floats({size_t{4}, record.size() / 4}, record.data(), self);
          })
      .def("discard_lead", &Merger::discard_lead, "span"_a)
      .def(
          "discard_change",
          [](Merger& self, Weights weights, Merger::Span span) {
            on_segments(self, weights,
                        [&](const Segments& all) { self.discard_change(all, span); });
          },
          "weights"_a.noconvert().none(false), "span"_a)
      .def(
          "take",
          [](Merger& self, Weights weights) {
            on_segments(self, weights, [&](const Segments& all) { self.take(all); });
          },
          "weights"_a.noconvert().none(false))
      .def(
          "merge",
          [](Merger& self, Weights weights, Rule rule, uint32_t solvers, float rate, float overlap,
             uint32_t look_ahead, uint32_t threads, bool takes) {
            const Recipe recipe{rule, solvers, rate, overlap, look_ahead, threads, takes};
            return on_segments(self, weights,
                               [&](const Segments& all) { return self.merge(all, recipe); });
          },
          "weights"_a.noconvert().none(false), "rule"_a, "solvers"_a, py::kw_only(),
          "rate"_a = 1.0f, "overlap"_a = 1.0f, "look_ahead"_a = 0, "threads"_a = 1,
          "takes"_a = true);
}

}  // namespace ibsync
