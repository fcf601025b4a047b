// The body of a datagram that holds the codes of several chunks. docs/protocol.md has its format.
#pragma once

#include <algorithm>
#include <vector>

#include "channel.h"

namespace ibsync {

// A bundle's chunks lie within this many of its first, so that one word can list them.
constexpr uint32_t kBundleChunks = 64;

struct Record {
  uint32_t chunk;
  uint64_t version;
  Bytes flips;  // The acknowledgement bits that change. Empty in a delta.
  Bytes code;
};

class BundleWriter {
 public:
  // The most that the first record adds to its flips and its code.
  static constexpr size_t kFramingBytes = 5;

  explicit BundleWriter(size_t most_bytes) : most_bytes_(most_bytes) {}

  bool empty() const { return !chunks_; }
  uint32_t first_chunk() const { return first_chunk_; }
  uint64_t first_version() const { return first_version_; }
  uint64_t chunks() const { return chunks_; }  // A bit for each, from the first on.
  Bytes bytes() const { return bytes_; }
  // Whether another record like the last is likely to fit.
  bool has_room() const {
    return !empty() && !(chunks_ >> (kBundleChunks - 1)) &&
           bytes_.size() + last_bytes_ * 9 / 8 <= most_bytes_;
  }

  // Returns false, having added nothing, if the record does not fit.
  bool add(const Record& record) {
    if (empty()) first_chunk_ = record.chunk, first_version_ = record.version;
    const uint32_t offset = record.chunk - first_chunk_;
    if (offset >= kBundleChunks || chunks_ >> offset & 1) return false;
    const size_t before = bytes_.size();
    const bool new_flips = !std::ranges::equal(record.flips, flips_);
    const int64_t newer = record.version - first_version_;
    put(offset);
    put(uint64_t(newer) << 1 ^ newer >> 63);
    put(record.code.size() << 1 | new_flips);
    if (new_flips) bytes_.insert(bytes_.end(), record.flips.begin(), record.flips.end());
    bytes_.insert(bytes_.end(), record.code.begin(), record.code.end());
    if (bytes_.size() > most_bytes_) {
      bytes_.resize(before);
      return false;
    }
    flips_.assign(record.flips.begin(), record.flips.end());
    last_bytes_ = bytes_.size() - before;
    chunks_ |= uint64_t{1} << offset;
    return true;
  }

  void clear() {
    bytes_.clear();
    flips_.clear();
    chunks_ = 0;
  }

 private:
  void put(uint64_t number) {
    for (; number >= 128; number >>= 7) bytes_.push_back(number | 128);
    bytes_.push_back(number);
  }

  size_t most_bytes_;
  std::vector<uint8_t> bytes_;
  std::vector<uint8_t> flips_;  // The last record's.
  size_t last_bytes_ = 0;
  uint32_t first_chunk_ = 0;
  uint64_t first_version_ = 0;
  uint64_t chunks_ = 0;
};

// Fills `records`, which then point into `body`. Returns false if the bundle is malformed.
inline bool read_bundle(Bytes body, uint32_t first_chunk, uint64_t first_version, size_t flip_bytes,
                        std::vector<Record>& records) {
  bool sound = true;
  const auto take = [&](uint64_t count) {
    sound &= count <= body.size();
    const Bytes taken = body.first(sound ? count : 0);
    body = body.subspan(taken.size());
    return taken;
  };
  const auto get = [&] {
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const Bytes byte = take(1);
      if (sound) number |= uint64_t{byte[0] & 127u} << shift;
      if (!sound || byte[0] < 128) break;
    }
    return number;
  };
  records.clear();
  for (Bytes flips; sound && !body.empty();) {
    const uint64_t offset = get(), newer = get(), size = get();
    if (size & 1) flips = take(flip_bytes);
    records.push_back({uint32_t(first_chunk + offset), first_version + (newer >> 1 ^ -(newer & 1)),
                       flips, take(size >> 1)});
    sound &=
        offset < kBundleChunks && records.size() <= kBundleChunks && flips.size() == flip_bytes;
  }
  return sound && !records.empty();
}

}  // namespace ibsync
