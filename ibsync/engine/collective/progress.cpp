#include "progress.h"

namespace ibsync::collective {
namespace {

constexpr size_t kMaxWindow = 32;
constexpr size_t kScratchBudgetBytes = 8 << 20;
constexpr size_t kLineBytes = 64;

}  // namespace

void Progress::begin(const Call& call, uint32_t number, Bytes input, std::span<uint8_t> output) {
  const Plan& plan = *call.plan;
  if (input.size() < plan.chunks[kInput] * call.chunk_bytes ||
      output.size() < plan.chunks[kOutput] * call.chunk_bytes) {
    throw std::invalid_argument("a buffer is too small for the plan");
  }
  for (const Queue& queue : plan.queues) {
    if (queue.kind == Queue::kLocal) continue;
    if (!links_.at(queue.peer)) {
      throw std::invalid_argument("the plan needs a link that is not open");
    }
    links_[queue.peer]->begin_call();
  }
  call_ = &call;
  header_ = call.header;
  header_.call = number;
  output_chunks_ = call.chunk_bytes ? output.size() / call.chunk_bytes : 0;
  tiles_ = (call.chunk_bytes + call.tile_bytes - 1) / call.tile_bytes;
  scratch_tile_bytes_ = (bytes_of(0) + kLineBytes - 1) / kLineBytes * kLineBytes;
  const size_t scratch_bytes = plan.chunks[kScratch] * scratch_tile_bytes_;
  window_ = std::min(kScratchBudgetBytes / std::max<size_t>(scratch_bytes, 1), kMaxWindow);
  window_ = std::clamp<size_t>(tiles_, 1, std::max(window_, call.burst));
  scratch_.resize(std::max(scratch_.size(), window_ * scratch_bytes + kLineBytes));
  buffers_[kInput] = const_cast<uint8_t*>(input.data());  // No plan writes to it.
  buffers_[kOutput] = output.data();
  buffers_[kScratch] = scratch_.data() + -uintptr_t(scratch_.data()) % kLineBytes;
  retired_ = 0;
  tiles_done_.assign(plan.steps.size(), 0);
  steps_done_.assign(window_, 0);
  cursors_.assign(plan.queues.size(), {});
  open_queues_ = 0;
  for (size_t i = 0; i < cursors_.size(); ++i) {
    if (plan.queues[i].kind == Queue::kLocal) cursors_[i].header_bytes = sizeof(Header);
    if (plan.queues[i].steps.empty()) cursors_[i].tile = tiles_;
    open_queues_ += !is_done(cursors_[i]);
  }
}

bool Progress::advance(bool stalled) {
  bool any = false;
  for (size_t i = 0; i < cursors_.size(); ++i) {
    const Queue& queue = call_->plan->queues[i];
    Cursor& cursor = cursors_[i];
    if (is_done(cursor)) continue;
    try {
      any |= queue.kind == Queue::kSend      ? send(queue, cursor, stalled)
             : queue.kind == Queue::kReceive ? receive(queue, cursor)
                                             : compute(queue, cursor);
    } catch (const std::runtime_error& error) {
      throw BrokenLink{queue.peer, error.what()};
    }
    open_queues_ -= is_done(cursor);
  }
  return any;
}

std::vector<std::pair<int, Direction>> Progress::awaited() const {
  std::vector<std::pair<int, Direction>> sides;
  for (size_t i = 0; i < cursors_.size(); ++i) {
    const Queue& queue = call_->plan->queues[i];
    if (queue.kind == Queue::kLocal) continue;
    if (cursors_[i].header_bytes < sizeof(Header) || ready_step(queue, cursors_[i])) {
      sides.emplace_back(queue.peer,
                         queue.kind == Queue::kSend ? Direction::kSend : Direction::kReceive);
    }
  }
  return sides;
}

bool Progress::is_done(const Cursor& cursor) const {
  return cursor.tile >= tiles_ && cursor.header_bytes == sizeof(Header);
}

const Step* Progress::ready_step(const Queue& queue, const Cursor& cursor) const {
  if (cursor.tile >= std::min(tiles_, retired_ + window_)) return nullptr;
  const Step& step = call_->plan->steps[queue.steps[cursor.index]];
  for (const uint32_t earlier : step.after) {
    if (tiles_done_[earlier] <= cursor.tile) return nullptr;
  }
  return &step;
}

bool Progress::send(const Queue& queue, Cursor& cursor, bool stalled) {
  const Bytes head = Bytes(reinterpret_cast<const uint8_t*>(&header_), sizeof header_)
                         .subspan(cursor.header_bytes);
  Bytes body;
  if (const Step* step = ready_step(queue, cursor)) {
    body = {address(*step->source, cursor), bytes_of(cursor.tile) - cursor.offset};
  } else if (head.empty() || !(stalled || cursor.tile >= tiles_)) {
    return false;
  }
  const size_t bytes = links_[queue.peer]->send(head, body);
  cursor.header_bytes += std::min(bytes, head.size());
  if (bytes > head.size()) moved(queue, cursor, bytes - head.size());
  return bytes > 0;
}

bool Progress::receive(const Queue& queue, Cursor& cursor) {
  Link& link = *links_[queue.peer];
  if (cursor.header_bytes < sizeof(Header)) {
    const std::span all(reinterpret_cast<uint8_t*>(&cursor.header), sizeof(Header));
    const size_t bytes = link.read(all.subspan(cursor.header_bytes));
    cursor.header_bytes += bytes;
    if (cursor.header_bytes == sizeof(Header) &&
        std::memcmp(&cursor.header, &header_, sizeof(Header))) {
      throw Mismatch{queue.peer, cursor.header};
    }
    return bytes > 0;
  }
  const Step* step = ready_step(queue, cursor);
  if (!step) return false;
  const std::span target(address(*step->target, cursor), bytes_of(cursor.tile) - cursor.offset);
  size_t bytes;
  if (step->addend) {
    const Arithmetic& arithmetic = call_->arithmetic;
    const Bytes got = link.peek(target.size(), arithmetic.element_bytes);
    if (got.empty()) return false;
    bytes = got.size();
    arithmetic.combine(target.data(), got.data(), address(*step->addend, cursor),
                       bytes / arithmetic.element_bytes);
    link.consume(bytes);
  } else if (!(bytes = link.read(target))) {
    return false;
  }
  moved(queue, cursor, bytes);
  return true;
}

bool Progress::compute(const Queue& queue, Cursor& cursor) {
  const Step* step = ready_step(queue, cursor);
  if (!step) return false;
  const size_t bytes = bytes_of(cursor.tile);
  uint8_t* target = address(*step->target, cursor);
  const uint8_t* source = address(*step->source, cursor);
  if (step->addend) {
    call_->arithmetic.combine(target, source, address(*step->addend, cursor),
                              bytes / call_->arithmetic.element_bytes);
  } else if (target != source) {
    std::memcpy(target, source, bytes);
  }
  moved(queue, cursor, bytes);
  return true;
}

void Progress::moved(const Queue& queue, Cursor& cursor, size_t bytes) {
  cursor.offset += bytes;
  if (cursor.offset < bytes_of(cursor.tile)) return;
  cursor.offset = 0;
  ++tiles_done_[queue.steps[cursor.index]];
  ++steps_done_[cursor.tile % window_];
  const size_t first_of_burst = cursor.tile - cursor.tile % call_->burst;
  if (++cursor.tile == std::min(first_of_burst + call_->burst, tiles_)) {
    cursor.index = (cursor.index + 1) % queue.steps.size();
    if (cursor.index) cursor.tile = first_of_burst;
  }
  retire_tiles();
}

void Progress::retire_tiles() {
  const Arithmetic& arithmetic = call_->arithmetic;
  for (; steps_done_[retired_ % window_] == tiles_done_.size(); ++retired_) {
    steps_done_[retired_ % window_] = 0;
    for (size_t chunk = 0; arithmetic.divide && chunk < output_chunks_; ++chunk) {
      uint8_t* tile = buffers_[kOutput] + chunk * call_->chunk_bytes + retired_ * call_->tile_bytes;
      arithmetic.divide(tile, bytes_of(retired_) / arithmetic.element_bytes, links_.size());
    }
  }
}

size_t Progress::bytes_of(size_t tile) const {
  return std::min(call_->tile_bytes, call_->chunk_bytes - tile * call_->tile_bytes);
}

uint8_t* Progress::address(const Slot& slot, const Cursor& cursor) const {
  const auto [buffer, chunk] = slot;
  const size_t start =
      buffer == kScratch
          ? (cursor.tile % window_ * call_->plan->chunks[kScratch] + chunk) * scratch_tile_bytes_
          : chunk * call_->chunk_bytes + cursor.tile * call_->tile_bytes;
  return buffers_[buffer] + start + cursor.offset;
}

}  // namespace ibsync::collective
