// A stand-in for libsodium, which the sanitizers can see into. It touches the same bytes, and
// notices a change to any input. It hides nothing from anybody.
#pragma once

#include "cipher.h"

namespace ibsync {

inline uint64_t checksum(std::initializer_list<Bytes> parts) {
  uint64_t sum = 0;
  for (const Bytes part : parts) {
    for (const uint8_t each : part) sum = sum * 1'000'003 + each + 1;
  }
  return sum;
}

inline Cipher stand_in_cipher() {
  using In = Cipher::In;
  using Size = Cipher::Size;
  const auto encrypt = [](uint8_t* out, Size*, In plain, Size bytes, In extra, Size extra_bytes, In,
                          In nonce, In key) {
    for (Size i = 0; i < bytes; ++i) out[i] = ~plain[i];
    const uint64_t sum = checksum({{out, bytes}, {extra, extra_bytes}, {nonce, 16}, {key, 16}});
    for (size_t i = 0; i < kTagBytes; ++i) out[bytes + i] = sum >> i % 8 * 8;
    return 0;
  };
  const auto decrypt = [](uint8_t* out, Size*, uint8_t*, In sealed, Size bytes, In extra,
                          Size extra_bytes, In nonce, In key) {
    if (bytes < kTagBytes) return -1;
    bytes -= kTagBytes;
    const uint64_t sum = checksum({{sealed, bytes}, {extra, extra_bytes}, {nonce, 16}, {key, 16}});
    for (Size i = 0; i < bytes; ++i) out[i] = ~sealed[i];
    for (size_t i = 0; i < kTagBytes; ++i) {
      if (sealed[bytes + i] != uint8_t(sum >> i % 8 * 8)) return -1;
    }
    return 0;
  };
  return {encrypt, decrypt, kTagBytes};
}

// Its state is what it has been given so far.
inline VectorCipher stand_in_vector_cipher() {
  using In = VectorCipher::In;
  struct State {
    Bytes extra;
    In nonce, key, start;
  };
  const auto begin = [](void* state, In extra, size_t extra_bytes, In nonce, In key) {
    new (state) State{{extra, extra_bytes}, nonce, key, nullptr};
  };
  const auto update = [](void* state, uint8_t* out, In plain, size_t bytes) {
    if (In& start = static_cast<State*>(state)->start; !start) start = out;
    std::memcpy(out, plain, bytes);
    return 0;
  };
  const auto finish = [](void* state, uint8_t* tag, size_t) {
    const auto& [extra, nonce, key, start] = *static_cast<State*>(state);
    const size_t bytes = start ? tag - start : 0;
    return stand_in_cipher().encrypt(tag - bytes, nullptr, tag - bytes, bytes, extra.data(),
                                     extra.size(), nullptr, nonce, key);
  };
  const auto decrypt = [](uint8_t* out, In sealed, size_t bytes, size_t, In extra,
                          size_t extra_bytes, In nonce, In key) {
    return stand_in_cipher().decrypt(out, nullptr, nullptr, sealed, bytes, extra, extra_bytes,
                                     nonce, key);
  };
  return {begin, update, finish, decrypt};
}

}  // namespace ibsync
