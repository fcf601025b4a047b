// The datagram format. docs/protocol.md describes it field by field.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace ibsync {

static_assert(std::endian::native == std::endian::little, "The wire format is little-endian.");

constexpr uint8_t kProtocolVersion = 5;

enum class Kind : uint8_t {
  kDelta = 1,    // A rank's change to a chunk, to the chunk's owner.
  kPosition,     // A chunk's values, from its owner. Without them it is a receipt (replica.h).
  kOffer,        // A chunk's last known position, to the rank that owns it in a new epoch.
  kProbe,        // Asks for feedback on everything sent so far. Also the heartbeat.
  kFeedback,     // Tells which of a stream's datagrams have arrived.
  kLoad,         // A delta whose floats replace the chunk's values, except where they are NaN.
  kDeltas,       // A bundle of rounded deltas (bundle.h).
  kDifferences,  // A bundle of positions, each as its difference from the version before.
};

enum Flag : uint8_t {
  kMulticast = 1,   // Belongs to, or answers, a multicast stream.
  kAnswerNow = 2,   // Feedback should not wait for more datagrams.
  kOffered = 4,     // Every offer from the sender to the receiver has arrived.
  kSawOffered = 8,  // The sender has seen the receiver's kOffered.
};

// Those about one chunk go on with one acknowledgement bit for each slot, then the floats.
struct [[gnu::packed]] Header {
  uint64_t job;
  uint8_t protocol;
  Kind kind : 4;
  uint8_t flags : 4;
  uint16_t sender;
  uint32_t incarnation;
  uint32_t epoch;
  uint32_t sequence;  // In probes and feedback: the number after the stream's newest.
  uint32_t chunk;     // In feedback: the sequence of the newest probe.
  uint64_t version;   // In a delta: the version of the position that its sender holds.
                      // In probes and feedback: `Stamps`.
};
static_assert(sizeof(Header) == 36);

// A *blank* is a position or an offer of a chunk of zeros, with one of them in place of all.
constexpr size_t kBlankBytes = sizeof(float);

// Clock readings in microseconds, which wrap around.
struct Stamps {
  uint32_t own;     // The sender's.
  uint32_t echoed;  // In feedback: that of the probe that it answers, or else 0.
};

// A version is an epoch and a count of changes within it, so later epochs are newer. 0 is "none".
constexpr int kVersionCountBits = 40;
constexpr uint32_t kMaxEpoch = (1u << (64 - kVersionCountBits)) - 1;
constexpr uint64_t first_version(uint32_t epoch) { return uint64_t{epoch} << kVersionCountBits; }
constexpr uint32_t epoch_of(uint64_t version) { return version >> kVersionCountBits; }

// How far sequence number `a` is ahead of `b`, across wrap-around.
constexpr int32_t ahead(uint32_t a, uint32_t b) { return static_cast<int32_t>(a - b); }

}  // namespace ibsync
