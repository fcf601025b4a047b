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
  uint64_t key_id : 15;  // Tells a slot's present holder from the last.
  uint64_t cipher : 1;   // An index into `Ciphers`.
  uint64_t counter : 48;
};
static_assert(sizeof(Envelope) == 16);

// The one that needs AES instructions at both ends to be fast, and then the one that does not.
using Ciphers = std::array<Cipher, 2>;

// A channel's keys and counters. They outlast each SealedChannel, of which one uses them at a time.
class Keyring {
 public:
  // A key of 16 bytes and one of 32, their id in 2, and whether the holder lacks AES instructions.
  static constexpr size_t kCredentialBytes = 51;

  // With no ciphers, datagrams only get their envelope.
  Keyring(std::optional<Ciphers> ciphers, uint32_t job, std::string_view credential);

  size_t overhead_bytes() const { return sizeof(Envelope) + (ciphers_ ? kTagBytes : 0); }

 private:
  friend class SealedChannel;

  struct Credential {
    std::array<Key, 2> keys;  // By cipher.
    uint16_t id;
    bool lacks_aes;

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

  const std::optional<Ciphers> ciphers_;
  const uint32_t job_;
  const Credential own_;
  std::vector<std::unique_ptr<Peer>> peers_;  // By slot.
  std::vector<uint64_t> unicasts_sent_;       // By slot, whoever has held it.
  uint64_t multicasts_sent_ = 0;
  size_t peers_without_aes_ = 0;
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
  void seal(std::span<uint8_t> datagram) override;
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
