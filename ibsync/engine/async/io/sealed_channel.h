// A channel that encrypts and authenticates another's datagrams, and rejects replays.
//
// Each channel seals with random keys of its own, which its peers get with its address. The nonce
// is the envelope, whose counter never repeats for one receiver. A unicast also authenticates the
// receiver's key, so no other channel takes it, not even a later one in the same slot.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "async/io/replay_window.h"
#include "channel.h"

namespace ibsync {

// What precedes each datagram in the clear. docs/security.md describes it.
struct Envelope {
  static constexpr uint16_t kToAll = 0xFFFF;

  uint32_t job;  // Tells jobs and rails apart. It is no secret.
  uint16_t sender;
  uint16_t receiver;
  uint64_t key_id : 14;  // Tells a slot's present holder from the last.
  uint64_t cipher : 2;   // A `CipherKind`.
  uint64_t counter : 48;
};
static_assert(sizeof(Envelope) == 16);

// By the width of the AES instructions that a cipher needs to be fast, the widest first. Two ends
// use the first that both have.
enum CipherKind : uint8_t { kAes512, kAes256, kAes128, kPortable, kCipherKinds };

// The last so many of the kinds, and at least two.
struct Ciphers {
  std::vector<VectorCipher> vector;
  std::array<Cipher, 2> scalar;

  const VectorCipher& vector_of(int kind) const { return vector.end()[kind - kAes128]; }
  const Cipher& scalar_of(int kind) const { return scalar[kind - kAes128]; }
};

// A channel's keys and counters. They outlast each SealedChannel, of which one uses them at a time.
class Keyring {
 public:
  // Three keys of 16 bytes and one of 32, their id in 2, and the holder's first `CipherKind`.
  static constexpr size_t kCredentialBytes = 83;

  // With no ciphers, datagrams only get their envelope.
  Keyring(std::optional<Ciphers> ciphers, uint32_t job, std::string_view credential);

  size_t overhead_bytes() const { return sizeof(Envelope) + (ciphers_ ? kTagBytes : 0); }

 private:
  friend class SealedChannel;

  struct Credential {
    std::array<Key, kCipherKinds> keys;
    uint16_t id;
    CipherKind first_kind;

    static Credential parse(std::string_view bytes);
  };

  struct Peer {
    Credential credential;
    ReplayWindow unicasts{};
    ReplayWindow multicasts{};
  };

  const Peer* find(size_t slot) const {
    return slot < peers_.size() ? peers_[slot].get() : nullptr;
  }

  // For a datagram to that peer, or with none to all.
  CipherKind kind_for(const Peer* peer) const;

  const std::optional<Ciphers> ciphers_;
  const uint32_t job_;
  const Credential own_;
  std::vector<std::unique_ptr<Peer>> peers_;  // By slot.
  std::vector<uint64_t> unicasts_sent_;       // By slot, whoever has held it.
  uint64_t multicasts_sent_ = 0;
  std::array<size_t, kCipherKinds> peers_by_first_kind_{};
};

class SealedChannel final : public Channel, private Receiver, private Sealer {
 public:
  SealedChannel(std::shared_ptr<Channel> inner, std::shared_ptr<Keyring> keys, uint16_t slot);

  // An address is the peer's credential, followed by its address for the inner channel.
  void set_peer(int slot, const std::string& address) override;
  void send(std::span<const Datagram> datagrams) override;
  bool receive(Receiver& receiver) override;
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override {
    inner_->wait(doorbell_fd, timeout_ns);
  }
  Refusals refusals() const override { return refusals_; }

 private:
  void seal(uint8_t* out, Bytes head, Bytes body) override;
  bool open(const Envelope& envelope, Bytes sealed, const Keyring::Peer& sender);  // To `opened_`.
  void deliver(Bytes datagram) override;

  const std::shared_ptr<Channel> inner_;
  const std::shared_ptr<Keyring> keys_;
  const uint16_t slot_;
  Receiver* receiver_ = nullptr;  // During `receive`.
  Refusals refusals_;
  std::vector<Datagram> outbox_;
  std::vector<uint8_t> heads_;
  std::vector<uint8_t> opened_;
};

}  // namespace ibsync
