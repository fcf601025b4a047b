// Passes that only read a model's weights, to find what its loop has written. _native.pyi has the
// signatures.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <system_error>
#include <thread>

#include "async/buffer/lanes.h"
#include "async/buffer/merge.h"
#include "cuda/narrow.h"
#include "simd.h"

namespace py = pybind11;
using namespace py::literals;

namespace ibsync {
namespace {

constexpr uint64_t kPieceBytes = 1 << 20;
constexpr uint64_t kMinThreadBytes = 4 << 20;
constexpr size_t kRunFloats = 1024;
constexpr size_t kSumLanes = 16;

using Floats = py::array_t<float, py::array::c_style>;

// Some of a tensor's memory, which one thread reads.
struct Piece {
  size_t tensor;
  uint64_t offset, bytes;
};

// Returns read(piece) for each piece of tensors of these sizes. It runs without the GIL.
template <class Read>
auto read_pieces(const std::vector<uint64_t>& sizes, uint64_t threads, Read read) {
  py::gil_scoped_release released;
  std::vector<std::pair<Piece, uint64_t>> found;
  uint64_t total = 0;
  for (size_t tensor = 0; tensor < sizes.size(); total += sizes[tensor++]) {
    for (uint64_t at = 0; at < sizes[tensor]; at += kPieceBytes) {
      found.push_back({{tensor, at, std::min(kPieceBytes, sizes[tensor] - at)}, 0});
    }
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i; (i = next++) < found.size();) found[i].second = read(found[i].first);
  };
  std::vector<std::jthread> helpers;
  try {
    while (helpers.size() + 1 < std::min(threads, total / kMinThreadBytes)) {
      helpers.emplace_back(work);
    }
  } catch (const std::system_error&) {  // Fewer threads do the same work.
  }
  work();
  helpers.clear();
  return found;
}

// For each tensor, the largest of the magnitudes whose bits read(piece) returns.
template <class Read>
Floats largest_of_each(const std::vector<uint64_t>& sizes, uint64_t threads, Read read) {
  std::vector<uint32_t> largest(sizes.size());
  for (const auto& [piece, bits] : read_pieces(sizes, threads, read)) {
    largest[piece.tensor] = std::max<uint32_t>(largest[piece.tensor], bits);
  }
  Floats result(largest.size());
  std::ranges::transform(largest, result.mutable_data(),
                         [](uint32_t bits) { return std::bit_cast<float>(bits); });
  return result;
}

// The bits of the largest |weights - base|. They sort as the magnitudes do, with NaN at the top.
IBSYNC_KERNEL int largest_gap(const float* weights, const float* base, size_t count) {
  int largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const int size = std::bit_cast<int>(weights[i] - base[i]) & 0x7fffffff;
    largest = largest > size ? largest : size;
  }
  return largest;
}

int largest_gap(const uint16_t* weights, const float* base, Format format, size_t count) {
  int largest = 0;
  for (size_t done = 0; done < count; done += kRunFloats) {
    float values[kRunFloats];
    const size_t run = std::min(kRunFloats, count - done);
    widen(values, weights + done, base + done, format, run);
    largest = std::max(largest, largest_gap(values, base + done, run));
  }
  return largest;
}

// Fletcher's two sums in each lane, so that values which change places change it too. It calls
// visit(done) for each whole line, so that other work can share the pass.
template <class Visit>
IBSYNC_INLINE uint64_t checksum_with(const char* bytes, size_t count, Visit visit) {
  uint32_t sums[kSumLanes] = {}, sums_of_sums[kSumLanes] = {};
  size_t done = 0;
  for (; done + sizeof sums <= count; done += sizeof sums) {
    prefetch(bytes + done + kAheadFloats * sizeof(float));
#pragma omp simd
    for (size_t lane = 0; lane < kSumLanes; ++lane) {
      uint32_t word;
      std::memcpy(&word, bytes + done + lane * sizeof word, sizeof word);
      sums[lane] += word ^ word >> 15;  // Or else two changes of sign would cancel.
      sums_of_sums[lane] += sums[lane];
    }
    visit(done);
  }
  uint64_t mixed = 0;
  const auto mix = [&](uint32_t value) { mixed = (mixed ^ value) * 0x9e3779b97f4a7c15; };
  for (size_t lane = 0; lane < kSumLanes; ++lane) mix(sums[lane]), mix(sums_of_sums[lane]);
  for (; done < count; ++done) mix(uint8_t(bytes[done]));
  return mixed;
}

IBSYNC_KERNEL uint64_t checksum(const char* bytes, size_t count) {
  return checksum_with(bytes, count, [](size_t) {});
}

// Stores the weights' changes in bfloat16, and returns the weights' checksum.
IBSYNC_KERNEL uint64_t record_changes(uint16_t* __restrict changes, const float* weights,
                                      const float* base, size_t count) {
  const auto record = [=](size_t from, size_t values) __attribute__((always_inline)) {
#pragma omp simd
    for (size_t i = from; i < from + values; ++i) {
      changes[i] = Bfloat16::narrow(weights[i] - base[i]);
    }
  };
  record(count - count % kSumLanes, count % kSumLanes);
  const auto line = [=](size_t done) __attribute__((always_inline)) {
    const size_t from = done / sizeof(float);
    prefetch(base + from + kAheadFloats);
    prefetch(changes + from + kAheadFloats);
    record(from, kSumLanes);
  };
  return checksum_with(reinterpret_cast<const char*>(weights), count * sizeof(float), line);
}

// Its maker keeps the weights' memory alive.
class WeightScan {
 public:
  using Row = std::tuple<uint64_t, uint64_t, uintptr_t, Format>;

  explicit WeightScan(std::vector<Row> rows) : rows_(std::move(rows)) {
    for (const auto& [start, count, address, format] : rows_) {
      sizes_.push_back(count * sizeof(float));
      end_ = std::max(end_, start + count);
    }
  }

  Floats largest_changes(const Floats& baseline, uint64_t threads) const {
    if (uint64_t(baseline.size()) < end_) throw std::invalid_argument("the baseline is too short");
    const float* base = baseline.data();
    return largest_of_each(sizes_, threads, [&](const Piece& piece) {
      const auto& [start, all, address, format] = rows_[piece.tensor];
      const size_t first = piece.offset / sizeof(float), count = piece.bytes / sizeof(float);
      const float* theirs = base + start + first;
      if (format != Format::kFloat32) {
        return largest_gap(reinterpret_cast<uint16_t*>(address) + first, theirs, format, count);
      }
      const float* weights = reinterpret_cast<float*>(address) + first;
      return untouched(weights, theirs, count) ? 0 : largest_gap(weights, theirs, count);
    });
  }

 private:
  friend class HeldSteps;

  std::vector<Row> rows_;
  std::vector<uint64_t> sizes_;  // In bytes of the baseline.
  uint64_t end_ = 0;
};

// What is left of each change without the held one, where that is more than its rounding.
IBSYNC_KERNEL int leave_out_held(float* changes, const uint16_t* held, size_t count) {
  int largest = 0;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < count; ++i) {
    const float step = Bfloat16::widen(held[i]), rest = changes[i] - step;
    changes[i] = std::abs(rest) <= std::abs(step) / 128 ? 0 : rest;
    const int size = std::bit_cast<int>(changes[i]) & 0x7fffffff;
    largest = largest > size ? largest : size;
  }
  return largest;
}

IBSYNC_KERNEL void subtract(float* changes, const float* weights, const float* base, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) changes[i] = weights[i] - base[i];
}

// A record of the steps that weights have taken since their baseline, to tell later writes from.
// It has each value's change in bfloat16, and a checksum of each block. So to find that nothing
// has been written, it reads only the weights. Each call's scan must have rows of the same sizes.
class HeldSteps {
 public:
  HeldSteps(const WeightScan& scan, Floats baseline) : baseline_(baseline), sizes_(scan.sizes_) {
    if (uint64_t(baseline.size()) < scan.end_) throw std::invalid_argument("a short baseline");
    for (const uint64_t bytes : sizes_) {
      firsts_.push_back(firsts_.back() + (bytes / sizeof(float) + kBlockFloats - 1) / kBlockFloats);
    }
    checksums_.resize(firsts_.back());
    steps_.resize(firsts_.back() * kBlockFloats);
  }

  void record(const WeightScan& scan, uint64_t threads) {
    visit_blocks(scan, threads, [&](const Block& block) {
      checksums_[block.index] = block.record(&steps_[block.index * kBlockFloats]);
      return 0;
    });
  }

  // For each row, the most that has been added to one weight since `record`.
  Floats largest_changes(const WeightScan& scan, uint64_t threads) const {
    return visit_blocks(scan, threads, [&](const Block& block) {
      float changes[kBlockFloats];
      return checksums_[block.index] == block.sum() ? 0 : find_writes(block, changes);
    });
  }

  Floats change(const WeightScan& scan, size_t row) const {
    check(scan);
    Floats changes(sizes_.at(row) / sizeof(float));
    for (uint64_t at = 0; at < uint64_t(changes.size()); at += kBlockFloats) {
      find_writes(block_at(scan, row, at), changes.mutable_data() + at);
    }
    return changes;
  }

 private:
  struct Block {
    uint64_t index;
    const char* weights;
    const float* base;
    Format format;
    size_t count;

    uint64_t sum() const { return checksum(weights, count * width(format)); }
    void find_changes(float* changes) const {
      const float* values = reinterpret_cast<const float*>(weights);
      if (format != Format::kFloat32) {
        widen(changes, reinterpret_cast<const uint16_t*>(weights), base, format, count);
        values = changes;
      }
      subtract(changes, values, base, count);
    }
    uint64_t record(uint16_t* steps) const {
      if (format == Format::kFloat32) {
        return record_changes(steps, reinterpret_cast<const float*>(weights), base, count);
      }
      float changes[kBlockFloats];
      find_changes(changes);
      narrow(steps, changes, Format::kBfloat16, count);
      return sum();
    }
  };

  static size_t width(Format format) { return format == Format::kFloat32 ? 4 : 2; }

  void check(const WeightScan& scan) const {
    if (scan.sizes_ != sizes_ || uint64_t(baseline_.size()) < scan.end_) {
      throw std::invalid_argument("the scan has other rows");
    }
  }

  Block block_at(const WeightScan& scan, size_t row, uint64_t at) const {
    const auto& [start, count, address, format] = scan.rows_[row];
    return {firsts_[row] + at / kBlockFloats, reinterpret_cast<char*>(address) + at * width(format),
            baseline_.data() + start + at, format, std::min<uint64_t>(kBlockFloats, count - at)};
  }

  int find_writes(const Block& block, float* changes) const {
    block.find_changes(changes);
    return leave_out_held(changes, &steps_[block.index * kBlockFloats], block.count);
  }

  // Returns for each row the largest of the magnitudes whose bits `visit` has returned.
  template <class Visit>
  Floats visit_blocks(const WeightScan& scan, uint64_t threads, Visit visit) const {
    check(scan);
    return largest_of_each(sizes_, threads, [&](const Piece& piece) {
      int largest = 0;
      const uint64_t end = (piece.offset + piece.bytes) / sizeof(float);
      for (uint64_t at = piece.offset / sizeof(float); at < end; at += kBlockFloats) {
        largest = std::max(largest, visit(block_at(scan, piece.tensor, at)));
      }
      return largest;
    });
  }

  Floats baseline_;
  std::vector<uint64_t> sizes_;
  std::vector<uint64_t> firsts_{0};  // Each row's first block.
  std::vector<uint64_t> checksums_;
  std::vector<uint16_t> steps_;
};

std::vector<uint64_t> checksums(const std::vector<uintptr_t>& addresses,
                                const std::vector<uint64_t>& sizes, uint64_t threads) {
  if (addresses.size() != sizes.size()) throw std::invalid_argument("each address needs a size");
  const auto found = read_pieces(sizes, threads, [&](const Piece& piece) {
    return checksum(reinterpret_cast<char*>(addresses[piece.tensor]) + piece.offset, piece.bytes);
  });
  std::vector<uint64_t> sums(sizes.size());
  for (const auto& [piece, sum] : found) sums[piece.tensor] = 31 * sums[piece.tensor] + sum;
  return sums;
}

// One for each block of the memory. The last block may be shorter.
py::array_t<uint64_t> block_checksums(uintptr_t address, uint64_t bytes, uint64_t block_bytes,
                                      uint64_t threads) {
  if (!block_bytes || kPieceBytes % block_bytes) throw std::invalid_argument("impossible block");
  py::array_t<uint64_t> result((bytes + block_bytes - 1) / block_bytes);
  uint64_t* sums = result.mutable_data();
  read_pieces({bytes}, threads, [&](const Piece& piece) {
    for (uint64_t at = piece.offset; at < piece.offset + piece.bytes; at += block_bytes) {
      const char* block = reinterpret_cast<char*>(address) + at;
      sums[at / block_bytes] = checksum(block, std::min(block_bytes, bytes - at));
    }
    return 0;
  });
  return result;
}

}  // namespace

void bind_scan(py::module_& module) {
  py::class_<WeightScan>(module, "WeightScan")
      .def(py::init<std::vector<WeightScan::Row>>())
      .def("largest_changes", &WeightScan::largest_changes, "baseline"_a.noconvert(), "threads"_a);
  py::class_<HeldSteps>(module, "HeldSteps")
      .def(py::init<const WeightScan&, Floats>(), "scan"_a, "baseline"_a.noconvert())
      .def("record", &HeldSteps::record, "scan"_a, "threads"_a)
      .def("largest_changes", &HeldSteps::largest_changes, "scan"_a, "threads"_a)
      .def("change", &HeldSteps::change, "scan"_a, "row"_a);
  module.def("checksums", &checksums, "addresses"_a, "sizes_bytes"_a, "threads"_a);
  module.def("block_checksums", &block_checksums, "address"_a, "size_bytes"_a, "block_bytes"_a,
             "threads"_a);
}

}  // namespace ibsync
