// Seals and opens the records of an ordered stream. Each direction has its own key, and a record's
// nonce is its number, so one that is changed, repeated, left out or moved does not open.
#pragma once

#include <algorithm>
#include <vector>

#include "cipher.h"

namespace ibsync::collective {

class Records {
 public:
  Records(Cipher cipher, std::string_view send_key, std::string_view receive_key)
      : cipher_(cipher), send_key_(key_from(send_key)), receive_key_(key_from(receive_key)) {}
  Records(const Records&) = delete;  // A copy would repeat nonces.

  // Writes `head` and `body` as one record, which is kTagBytes longer.
  void seal(uint8_t* out, Bytes head, Bytes body) {
    if (!head.empty()) {  // Not gathered in `out`, which an adapter may be able to write to.
      gathered_.assign(head.begin(), head.end());
      gathered_.insert(gathered_.end(), body.begin(), body.end());
      body = gathered_;
    }
    cipher_.seal(out, body, {}, nonce_of(sent_++), send_key_);
  }

  // Returns the number of bytes written to `out`.
  size_t open(uint8_t* out, Bytes record) {
    if (record.size() <= kTagBytes ||
        !cipher_.open(out, record, {}, nonce_of(received_), receive_key_)) {
      reject();
    }
    ++received_;
    return record.size() - kTagBytes;
  }

  [[noreturn]] static void reject() {
    throw std::runtime_error("a message on it was forged, or changed on its way");
  }

 private:
  static Nonce nonce_of(uint64_t number) {
    Nonce nonce{};
    std::memcpy(nonce.data(), &number, sizeof number);
    return nonce;
  }

  const Cipher cipher_;
  const Key send_key_;
  const Key receive_key_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  std::vector<uint8_t> gathered_;
};

}  // namespace ibsync::collective
