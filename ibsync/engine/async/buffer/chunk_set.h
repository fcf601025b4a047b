// A set of chunk numbers from a fixed range, which hands its members out in turn.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace ibsync {

struct Range {
  uint32_t begin = 0;
  uint32_t end = 0;

  uint32_t size() const { return end - begin; }
  bool contains(uint32_t chunk) const { return chunk >= begin && chunk < end; }
};

class ChunkSet {
 public:
  ChunkSet() = default;
  explicit ChunkSet(Range range) : begin_(range.begin), words_((range.size() + 63) / 64) {}

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool contains(uint32_t chunk) const { return words_[word(chunk)] & bit(chunk); }

  void insert(uint32_t chunk) {
    size_ += !contains(chunk);
    words_[word(chunk)] |= bit(chunk);
  }

  // Inserts a chunk that goes ahead of the others.
  void hurry(uint32_t chunk) {
    insert(chunk);
    hurried_.push_back(chunk);
  }

  void erase(uint32_t chunk) {
    size_ -= contains(chunk);
    words_[word(chunk)] &= ~bit(chunk);
  }

  // Removes the first member after the one taken last, wrapping around, so that none starves.
  // The set must not be empty.
  uint32_t take() {
    while (!hurried_.empty()) {  // In the order of their coming, so that they can share datagrams.
      const uint32_t chunk = hurried_[taken_++];
      if (2 * taken_ >= hurried_.size()) {
        hurried_.erase(hurried_.begin(), hurried_.begin() + std::exchange(taken_, 0));
      }
      if (!contains(chunk)) continue;
      erase(chunk);
      return chunk;
    }
    size_t index = cursor_ / 64;
    uint64_t members = index < words_.size() ? words_[index] & (~uint64_t{0} << cursor_ % 64) : 0;
    while (!members) {
      index = index + 1 < words_.size() ? index + 1 : 0;
      members = words_[index];
    }
    const uint32_t offset = index * 64 + std::countr_zero(members);
    erase(begin_ + offset);
    cursor_ = offset + 1;
    return begin_ + offset;
  }

  // Moves every member of `other`, which has the same range, into this set.
  void absorb(ChunkSet& other) {
    if (other.empty()) return;
    for (size_t index = 0; index < words_.size(); ++index) {
      size_ += std::popcount(other.words_[index] & ~words_[index]);
      words_[index] |= other.words_[index];
      other.words_[index] = 0;
    }
    other.size_ = 0;
  }

 private:
  size_t word(uint32_t chunk) const { return (chunk - begin_) / 64; }
  uint64_t bit(uint32_t chunk) const { return uint64_t{1} << (chunk - begin_) % 64; }

  uint32_t begin_ = 0;
  uint32_t cursor_ = 0;
  size_t size_ = 0;
  std::vector<uint64_t> words_;
  std::vector<uint32_t> hurried_;
  size_t taken_ = 0;  // Of those.
};

}  // namespace ibsync
