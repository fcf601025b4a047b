#include "async/io/sealed_channel.h"

#include <utility>

namespace ibsync {
namespace {

constexpr uint64_t kMaxCounter = (uint64_t{1} << 48) - 1;

Nonce nonce_of(const Envelope& envelope) {
  Nonce nonce{};
  std::memcpy(nonce.data(), &envelope, sizeof envelope);
  return nonce;
}

}  // namespace

Keyring::Credential Keyring::Credential::parse(std::string_view bytes) {
  if (bytes.size() < kCredentialBytes) throw std::invalid_argument("an address has no key");
  Credential parsed{{}, uint16_t(uint8_t(bytes[48]) | (bytes[49] & 0x7F) << 8), bytes[50] != 0};
  std::memcpy(parsed.keys[0].data(), &bytes[0], 16);
  parsed.keys[1] = key_from(bytes.substr(16, sizeof(Key)));
  return parsed;
}

Keyring::Keyring(std::optional<Ciphers> ciphers, uint32_t job, std::string_view credential)
    : ciphers_(ciphers), job_(job), own_(Credential::parse(credential)) {}

SealedChannel::SealedChannel(std::shared_ptr<Channel> inner, std::shared_ptr<Keyring> keys,
                             uint16_t slot)
    : inner_(std::move(inner)), keys_(std::move(keys)), slot_(slot) {}

void SealedChannel::set_peer(int slot, const std::string& address) {
  const auto credential = Keyring::Credential::parse(address);
  if (size_t(slot) >= keys_->peers_.size()) {
    keys_->peers_.resize(slot + 1);
    keys_->unicasts_sent_.resize(slot + 1);
  }
  auto& peer = keys_->peers_[slot];
  if (!peer || peer->credential.keys != credential.keys) {
    keys_->peers_without_aes_ += credential.lacks_aes - (peer && peer->credential.lacks_aes);
    peer.reset(new Keyring::Peer{credential});
  }
  inner_->set_peer(slot, address.substr(Keyring::kCredentialBytes));
}

void SealedChannel::send(std::span<const Datagram> datagrams) {
  size_t bytes = 0;
  for (const Datagram& each : datagrams) bytes += sizeof(Envelope) + each.head.size();
  if (heads_.size() < bytes) heads_.resize(bytes);
  outbox_.clear();
  uint8_t* head = heads_.data();
  for (const Datagram& each : datagrams) {
    if (each.to != kEveryone && !keys_->find(each.to)) continue;
    const Envelope envelope{keys_->job_, slot_, uint16_t(each.to), keys_->own_.id, 0, 0};
    std::memcpy(head, &envelope, sizeof envelope);
    uint8_t* end = std::ranges::copy(each.head, head + sizeof envelope).out;
    Sealer* sealer = keys_->ciphers_ ? this : nullptr;
    outbox_.push_back({each.to, {std::exchange(head, end), end}, each.body, sealer});
  }
  inner_->send(outbox_);
}

// The counter is drawn here, so a datagram that is written out twice gets two nonces.
void SealedChannel::seal(std::span<uint8_t> datagram) {
  Envelope envelope;
  std::memcpy(&envelope, datagram.data(), sizeof envelope);
  const bool to_all = envelope.receiver == Envelope::kToAll;
  uint64_t& sent = to_all ? keys_->multicasts_sent_ : keys_->unicasts_sent_[envelope.receiver];
  if (sent == kMaxCounter) throw std::runtime_error("its key has sealed all that it may");
  envelope.counter = ++sent;
  const auto* peer = to_all ? nullptr : &keys_->find(envelope.receiver)->credential;
  envelope.cipher = keys_->own_.lacks_aes || (peer ? peer->lacks_aes : keys_->peers_without_aes_);
  std::memcpy(datagram.data(), &envelope, sizeof envelope);
  const auto plain = datagram.subspan(sizeof envelope);
  (*keys_->ciphers_)[envelope.cipher].seal(plain.data(), plain, peer ? peer->keys[1] : Bytes(),
                                           nonce_of(envelope), keys_->own_.keys[envelope.cipher]);
}

bool SealedChannel::receive(Receiver& receiver) {
  receiver_ = &receiver;
  return inner_->receive(*this);
}

void SealedChannel::deliver(Bytes datagram) {
  Envelope envelope{};
  const bool whole = datagram.size() > keys_->overhead_bytes();
  if (whole) std::memcpy(&envelope, datagram.data(), sizeof envelope);
  const bool to_all = envelope.receiver == Envelope::kToAll;
  if (!whole || envelope.job != keys_->job_) return void(++refusals_.rejected);
  if (to_all && envelope.sender == slot_ && envelope.key_id == keys_->own_.id) return;  // Our own.
  const Keyring::Peer* known = keys_->find(envelope.sender);
  if (!known || known->credential.id != envelope.key_id ||
      !(to_all || envelope.receiver == slot_)) {
    return void(++refusals_.stale);
  }
  Bytes inside = datagram.subspan(sizeof envelope);
  if (keys_->ciphers_) {
    if (opened_.size() < inside.size()) opened_.resize(inside.size());
    Keyring::Peer& peer = *keys_->peers_[envelope.sender];
    const Cipher& cipher = (*keys_->ciphers_)[envelope.cipher];
    if (!cipher.open(opened_.data(), inside, to_all ? Bytes() : keys_->own_.keys[1],
                     nonce_of(envelope), peer.credential.keys[envelope.cipher]) ||
        !(to_all ? peer.multicasts : peer.unicasts).admit(envelope.counter)) {
      return void(++refusals_.rejected);
    }
    inside = {opened_.data(), inside.size() - kTagBytes};
  }
  if (!to_all) inner_->confirm_sender(envelope.sender);
  receiver_->deliver(inside);
}

}  // namespace ibsync
