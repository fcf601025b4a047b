#include "striped_link.h"

#include <stdexcept>

namespace ibsync::collective {
namespace {

constexpr size_t kStripeBytes = 60 << 10;  // Just under a power of two, as sealed slots are.

}  // namespace

StripedLink::StripedLink(std::vector<std::shared_ptr<SlotLink>> lanes, size_t home,
                         size_t peer_home)
    : SlotLink(least_slot_bytes(lanes)),
      lanes_(std::move(lanes)),
      sending_{home},
      receiving_{peer_home} {
  if (std::max(home, peer_home) >= lanes_.size()) throw std::invalid_argument("no such lane");
}

size_t StripedLink::least_slot_bytes(const std::vector<std::shared_ptr<SlotLink>>& lanes) {
  size_t least = SIZE_MAX;
  for (const auto& lane : lanes) {
    if (!lane) throw std::invalid_argument("a lane must be a link with slots");
    least = std::min(least, lane->slot_bytes_);
  }
  return least;
}

void StripedLink::begin_call() {
  for (Turn* turn : {&sending_, &receiving_}) *turn = {turn->home};
}

pollfd StripedLink::arm(Direction direction) {
  armed_.push_back(lanes_[(direction == Direction::kSend ? sending_ : receiving_).lane].get());
  return armed_.back()->arm(direction);
}

void StripedLink::disarm() {
  for (Link* lane : armed_) lane->disarm();
  armed_.clear();
}

bool StripedLink::drained() {
  bool all = true;
  for (const auto& lane : lanes_) all &= lane->drained();  // Any of them may have an error to throw.
  return all;
}

void StripedLink::publish(size_t bytes) {
  lanes_[sending_.lane]->publish(bytes);
  pass(sending_, bytes);
}

Bytes StripedLink::full_slot() {
  const Bytes slot = lanes_[receiving_.lane]->full_slot();
  full_bytes_ = std::min(slot.size(), slot_bytes_);
  return slot.first(full_bytes_);
}

void StripedLink::release() {
  lanes_[receiving_.lane]->release();
  pass(receiving_, full_bytes_);
}

void StripedLink::pass(Turn& turn, size_t bytes) const {
  if ((turn.bytes += bytes) >= kStripeBytes) turn = {turn.home, (turn.lane + 1) % lanes_.size()};
}

}  // namespace ibsync::collective
