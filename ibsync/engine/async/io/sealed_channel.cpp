#include "async/io/sealed_channel.h"

#include <bit>
#include <utility>

namespace ibsync {
namespace {

constexpr uint64_t kMaxCounter = (uint64_t{1} << 48) - 1;

}  // namespace

Keyring::Credential Keyring::Credential::parse(std::string_view bytes) {
  if (bytes.size() < kCredentialBytes) throw std::invalid_argument("an address has no key");
  Credential parsed{key_from(bytes.substr(0, sizeof(Key))), 0};
  std::memcpy(&parsed.id, bytes.data() + sizeof(Key), sizeof parsed.id);
  return parsed;
}

Keyring::Keyring(std::optional<Cipher> cipher, uint32_t job, std::string_view credential)
    : cipher_(cipher), job_(job), own_(Credential::parse(credential)) {}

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
  if (!peer || peer->credential.key != credential.key) peer.reset(new Keyring::Peer{credential});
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
    const Envelope envelope{keys_->job_, slot_, uint16_t(each.to), keys_->own_.id, 0};
    std::memcpy(head, &envelope, sizeof envelope);
    uint8_t* end = std::ranges::copy(each.head, head + sizeof envelope).out;
    Sealer* sealer = keys_->cipher_ ? this : nullptr;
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
  std::memcpy(datagram.data(), &envelope, sizeof envelope);
  const auto plain = datagram.subspan(sizeof envelope);
  const Bytes addressee = to_all ? Bytes() : keys_->find(envelope.receiver)->credential.key;
  keys_->cipher_->seal(plain.data(), plain, addressee, std::bit_cast<Nonce>(envelope),
                       keys_->own_.key);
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
  if (!known || known->credential.id != envelope.key_id || !(to_all || envelope.receiver == slot_)) {
    return void(++refusals_.stale);
  }
  const Bytes sealed = datagram.subspan(sizeof envelope);
  if (!keys_->cipher_) return receiver_->deliver(sealed);

  if (opened_.size() < sealed.size()) opened_.resize(sealed.size());
  Keyring::Peer& peer = *keys_->peers_[envelope.sender];
  if (!keys_->cipher_->open(opened_.data(), sealed, to_all ? Bytes() : keys_->own_.key,
                            std::bit_cast<Nonce>(envelope), peer.credential.key) ||
      !(to_all ? peer.multicasts : peer.unicasts).admit(envelope.counter)) {
    return void(++refusals_.rejected);
  }
  receiver_->deliver({opened_.data(), sealed.size() - kTagBytes});
}

}  // namespace ibsync
