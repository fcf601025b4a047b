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
  Credential parsed{{},
                    uint16_t(uint8_t(bytes[80]) | (bytes[81] & 0x3F) << 8),
                    CipherKind(std::min<uint8_t>(bytes[82], kPortable))};
  for (int kind = 0; kind < kCipherKinds; ++kind) {
    std::memcpy(parsed.keys[kind].data(), &bytes[16 * kind], kind == kPortable ? 32 : 16);
  }
  return parsed;
}

Keyring::Keyring(std::optional<Ciphers> ciphers, uint32_t job, std::string_view credential)
    : ciphers_(ciphers), job_(job), own_(Credential::parse(credential)) {
  if (ciphers_ && own_.first_kind + ciphers_->vector.size() < kAes128) {
    throw std::invalid_argument("the credential names a cipher that is not given");
  }
}

CipherKind Keyring::kind_for(const Peer* peer) const {
  if (peer) return std::max(own_.first_kind, peer->credential.first_kind);
  int kind = kPortable;
  while (kind > own_.first_kind && !peers_by_first_kind_[kind]) --kind;
  return CipherKind(kind);
}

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
    if (peer) --keys_->peers_by_first_kind_[peer->credential.first_kind];
    ++keys_->peers_by_first_kind_[credential.first_kind];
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
void SealedChannel::seal(uint8_t* out, Bytes head, Bytes body) {
  Envelope envelope;
  std::memcpy(&envelope, head.data(), sizeof envelope);
  const bool to_all = envelope.receiver == Envelope::kToAll;
  uint64_t& sent = to_all ? keys_->multicasts_sent_ : keys_->unicasts_sent_[envelope.receiver];
  if (sent == kMaxCounter) throw std::runtime_error("its key has sealed all that it may");
  envelope.counter = ++sent;
  const Keyring::Peer* peer = to_all ? nullptr : keys_->find(envelope.receiver);
  envelope.cipher = keys_->kind_for(peer);
  std::memcpy(out, &envelope, sizeof envelope);
  out += sizeof envelope;
  head = head.subspan(sizeof envelope);
  const Bytes addressee = peer ? peer->credential.keys[kPortable] : Bytes();
  const Key& key = keys_->own_.keys[envelope.cipher];
  const Ciphers& ciphers = *keys_->ciphers_;
  if (envelope.cipher < kAes128) {
    const VectorCipher& cipher = ciphers.vector_of(envelope.cipher);
    return cipher.seal(out, head, body, addressee, nonce_of(envelope), key);
  }
  const Bytes plain = join(out, head, body);
  // The next body mostly follows this one in memory, and can come in while the cipher works.
  for (size_t ahead = 0; ahead < std::min<size_t>(body.size(), 4096); ahead += 64) {
    __builtin_prefetch(body.data() + body.size() + ahead, 0, 2);
  }
  ciphers.scalar_of(envelope.cipher).seal(out, plain, addressee, nonce_of(envelope), key);
}

bool SealedChannel::open(const Envelope& envelope, Bytes sealed, const Keyring::Peer& sender) {
  if (envelope.cipher < keys_->own_.first_kind) return false;
  if (opened_.size() < sealed.size()) opened_.resize(sealed.size());
  const bool to_all = envelope.receiver == Envelope::kToAll;
  const auto open_with = [&](const auto& cipher) {
    return cipher.open(opened_.data(), sealed, to_all ? Bytes() : keys_->own_.keys[kPortable],
                       nonce_of(envelope), sender.credential.keys[envelope.cipher]);
  };
  return envelope.cipher < kAes128 ? open_with(keys_->ciphers_->vector_of(envelope.cipher))
                                   : open_with(keys_->ciphers_->scalar_of(envelope.cipher));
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
    Keyring::Peer& peer = *keys_->peers_[envelope.sender];
    if (!open(envelope, inside, peer) ||
        !(to_all ? peer.multicasts : peer.unicasts).admit(envelope.counter)) {
      return void(++refusals_.rejected);
    }
    inside = {opened_.data(), inside.size() - kTagBytes};
  }
  if (!to_all) inner_->confirm_sender(envelope.sender);
  receiver_->deliver(inside);
}

}  // namespace ibsync
