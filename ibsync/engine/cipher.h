// Authenticated encryption with a cipher of libsodium or libaegis. Python finds its functions and
// passes them in (cipher.py), so the build needs neither library nor their headers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string_view>

namespace ibsync {

using Bytes = std::span<const uint8_t>;
// The largest of any cipher. One that needs less takes the first bytes.
using Key = std::array<uint8_t, 32>;
using Nonce = std::array<uint8_t, 24>;

constexpr size_t kTagBytes = 32;  // A shorter tag is followed by zeros.

inline Key key_from(std::string_view bytes) {
  Key key;
  if (bytes.size() != key.size()) throw std::invalid_argument("a key has the wrong size");
  std::memcpy(key.data(), bytes.data(), key.size());
  return key;
}

struct Cipher {
  using Size = unsigned long long;
  using In = const uint8_t*;
  using Encrypt = int(uint8_t*, Size*, In, Size, In, Size, In, In, In);
  using Decrypt = int(uint8_t*, Size*, uint8_t*, In, Size, In, Size, In, In);

  // Writes the ciphertext and then the tag to `out`, which may be where `plain` is.
  void seal(uint8_t* out, Bytes plain, Bytes associated, const Nonce& nonce, const Key& key) const {
    encrypt(out, nullptr, plain.data(), plain.size(), associated.data(), associated.size(), nullptr,
            nonce.data(), key.data());
    std::fill(out + plain.size() + tag_bytes, out + plain.size() + kTagBytes, 0);
  }

  // Returns whether `sealed`, of kTagBytes or more, is authentic. If not, `out` has none of it.
  [[nodiscard]] bool open(uint8_t* out, Bytes sealed, Bytes associated, const Nonce& nonce,
                          const Key& key) const {
    const Bytes zeros = sealed.last(kTagBytes - tag_bytes);
    return std::ranges::all_of(zeros, [](uint8_t each) { return !each; }) &&
           decrypt(out, nullptr, nullptr, sealed.data(), sealed.size() - zeros.size(),
                   associated.data(), associated.size(), nonce.data(), key.data()) == 0;
  }

  Encrypt* encrypt;
  Decrypt* decrypt;
  size_t tag_bytes;
};

// Of this processor's widest AES instructions, if they take more than one block. Otherwise 0.
inline int vector_aes_bits() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("vaes")) return __builtin_cpu_supports("avx512f") ? 512 : 256;
#endif
  return 0;
}

// A cipher of libaegis, for vector AES instructions. It takes its text in parts, and so reads a
// chunk where it lies.
struct VectorCipher {
  static constexpr size_t kMostStateBytes = 2048;

  using In = const uint8_t*;
  using Begin = void(void*, In, size_t, In, In);
  using Update = int(void*, uint8_t*, In, size_t);
  using Finish = int(void*, uint8_t*, size_t);
  using Decrypt = int(uint8_t*, In, size_t, size_t, In, size_t, In, In);

  // Writes the ciphertext of both parts and then the tag to `out`, which overlaps neither.
  void seal(uint8_t* out, Bytes head, Bytes body, Bytes associated, const Nonce& nonce,
            const Key& key) const {
    alignas(64) uint8_t state[kMostStateBytes];
    begin(state, associated.data(), associated.size(), nonce.data(), key.data());
    for (const Bytes part : {head, body}) {
      if (!part.empty()) update(state, out, part.data(), part.size());
      out += part.size();
    }
    finish(state, out, kTagBytes);
  }

  // As `Cipher::open`.
  [[nodiscard]] bool open(uint8_t* out, Bytes sealed, Bytes associated, const Nonce& nonce,
                          const Key& key) const {
    return decrypt(out, sealed.data(), sealed.size(), kTagBytes, associated.data(),
                   associated.size(), nonce.data(), key.data()) == 0;
  }

  Begin* begin;
  Update* update;
  Finish* finish;
  Decrypt* decrypt;
};

}  // namespace ibsync
