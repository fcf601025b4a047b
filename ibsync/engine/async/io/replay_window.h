// Which of a sender's numbered datagrams have come, as in IPsec (RFC 6479).
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace ibsync {

class ReplayWindow {
 public:
  // Records a number. Returns false if it has come before, or is too old to tell.
  bool admit(uint64_t number) {
    const uint64_t word = number / 64, bit = uint64_t{1} << number % 64;
    if (word + kWords <= newest_word_) return false;
    for (uint64_t next = newest_word_ + 1; next <= std::min(word, newest_word_ + kWords); ++next) {
      words_[next % kWords] = 0;
    }
    newest_word_ = std::max(newest_word_, word);
    if (words_[word % kWords] & bit) return false;
    words_[word % kWords] |= bit;
    return true;
  }

 private:
  static constexpr uint64_t kWords = 128;  // Four times the largest window of a stream.

  uint64_t newest_word_ = 0;
  std::array<uint64_t, kWords> words_{};
};

}  // namespace ibsync
