#include "async/buffer/buffer.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "async/buffer/kernels.h"
#include "close_on_fork.h"

namespace ibsync {
namespace {

constexpr size_t kPageBytes = 4096;
// A solver's weights tend to start just after a page's start, and the processor holds a load back
// for a recent store to the same place in any page. So the parts start elsewhere.
constexpr size_t kStaggerBytes = 2688;
static_assert(sizeof(Buffer::Control) <= kPageBytes);

size_t whole_pages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

int checked(long result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

}  // namespace

StripeLock::StripeLock(Stripe& stripe) : mutex_(stripe.mutex) {
  if (pthread_mutex_lock(&mutex_) == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
}

Buffer::Buffer(uint64_t floats, uint32_t chunk_floats, uint32_t rails, bool shared, bool sparse)
    : floats_(floats), chunk_floats_(chunk_floats), sparse_(sparse) {
  if (!chunk_floats || chunk_floats % kChunkAlignFloats || floats / chunk_floats >= INT32_MAX ||
      !rails || rails > kMaxRails) {
    throw std::invalid_argument("impossible buffer layout");
  }
  try {
    // Unlike a file in /dev/shm, a memfd has no size limit and leaves nothing behind.
    fds_.push_back(
        shared ? checked(close_on_fork(memfd_create("ibsync", MFD_CLOEXEC)), "memfd_create") : -1);
    while (fds_.size() <= rails) {
      fds_.push_back(checked(close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), "eventfd"));
    }
    map(true);
  } catch (...) {
    release();
    throw;
  }
  control_->floats = floats;
  control_->chunk_floats = chunk_floats;
  control_->rails = rails;
  control_->solvers = 1;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  for (uint32_t i = 0; i < stripes(); ++i) pthread_mutex_init(&stripes_[i].mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

Buffer::Buffer(std::vector<int> fds) : fds_(std::move(fds)) {
  try {
    Control stored{};
    checked(pread(fds_.at(0), &stored, sizeof stored, 0), "reading the flat buffer");
    if (!stored.chunk_floats || fds_.size() != stored.rails + 1) {
      throw std::invalid_argument("these descriptors are not a flat buffer's");
    }
    floats_ = stored.floats;
    chunk_floats_ = stored.chunk_floats;
    map(false);
  } catch (...) {
    release();
    throw;
  }
}

Buffer::~Buffer() { release(); }

void Buffer::map(bool create) {
  const size_t stripe_bytes = whole_pages(stripes() * sizeof(Stripe));
  const size_t part_bytes = whole_pages(size_t{chunks()} * chunk_floats_ * sizeof(float));
  part_floats_ = part_bytes / sizeof(float);
  bytes_ = kPageBytes + stripe_bytes + kStaggerBytes + 3 * part_bytes;
  const bool shared = fds_[0] >= 0;
  if (create && shared) checked(ftruncate(fds_[0], bytes_), "sizing the flat buffer");
  const int flags = shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, flags, fds_[0], 0);
  checked(memory == MAP_FAILED ? -1 : 0, "mapping the flat buffer");
  madvise(memory, bytes_, sparse_ ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  madvise(memory, bytes_, MADV_DONTFORK);  // A child would keep it allocated after the job.
  mapped_by_ = getpid();
  auto* start = static_cast<uint8_t*>(memory);
  control_ = reinterpret_cast<Control*>(start);
  stripes_ = reinterpret_cast<Stripe*>(start + kPageBytes);
  parts_ = reinterpret_cast<float*>(start + kPageBytes + stripe_bytes + kStaggerBytes);
}

void Buffer::release() {
  if (control_ && getpid() == mapped_by_) munmap(control_, bytes_);
  for (int fd : fds_) {
    if (fd >= 0) close(fd);
  }
}

Range Buffer::rail_chunks(uint32_t rail) const {
  if (rail >= control_->rails) throw std::invalid_argument("no such rail");
  const auto edge = [&](uint64_t index) {
    const uint32_t stripe = (index * stripes() + control_->rails - 1) / control_->rails;
    return std::min(chunks(), stripe * kStripeChunks);
  };
  return {edge(rail), edge(rail + 1)};
}

const float* Buffer::value(uint32_t chunk, uint32_t offset, uint32_t count, float* scratch) const {
  const Stripe& stripe = stripe_of(chunk);
  if ((stripe.pending_load | stripe.in_flight_load) & bit(chunk)) [[unlikely]] {
    const auto apply = [&](uint64_t present, uint64_t loads, const float* part) {
      if (!(present & bit(chunk))) return;
      (loads & bit(chunk) ? ibsync::assign : accumulate)(scratch, part + offset, count);
    };
    std::copy_n(position(chunk) + offset, count, scratch);
    apply(stripe.in_flight, stripe.in_flight_load, in_flight(chunk));
    apply(stripe.pending, stripe.pending_load, pending(chunk));
    return scratch;
  }
  const float* parts[3] = {position(chunk) + offset};
  int found = 1;
  if (stripe.in_flight & bit(chunk)) parts[found++] = in_flight(chunk) + offset;
  if (stripe.pending & bit(chunk)) parts[found++] = pending(chunk) + offset;
  if (found == 1) return parts[0];
  add_up(scratch, parts[0], parts[1], parts[2], count);
  return scratch;
}

void Buffer::read(float* values, uint64_t start, uint64_t count) const {
  if (start > floats_ || count > floats_ - start) throw std::invalid_argument("past the buffer");
  for (uint64_t done = 0, part; done < count; done += part) {
    const uint32_t chunk = (start + done) / chunk_floats_, offset = (start + done) % chunk_floats_;
    part = std::min<uint64_t>(chunk_floats_ - offset, count - done);
    StripeLock lock(stripe_of(chunk));
    const float* found = value(chunk, offset, part, values + done);
    if (found != values + done) std::memcpy(values + done, found, part * sizeof(float));
  }
}

void Buffer::load(const float* weights) {
  if (!sparse_) return void(std::copy_n(weights, floats_, position(0)));
  for (uint64_t start = 0; start < floats_; start += chunk_floats_) {
    const size_t bytes = std::min<uint64_t>(chunk_floats_, floats_ - start) * sizeof(float);
    if (std::memcmp(position(0) + start, weights + start, bytes)) {
      std::memcpy(position(0) + start, weights + start, bytes);
    }
  }
}

void Buffer::publish_alone(uint64_t start, uint64_t count) {
  if (start > floats_ || count > floats_ - start) throw std::invalid_argument("past the buffer");
  std::vector<float> scratch(chunk_floats_);
  for (uint64_t done = 0, part; done < count; done += part) {
    const uint32_t chunk = (start + done) / chunk_floats_, offset = (start + done) % chunk_floats_;
    part = std::min<uint64_t>(chunk_floats_ - offset, count - done);
    StripeLock lock(stripe_of(chunk));
    const float* found = value(chunk, offset, part, scratch.data());
    std::memmove(position(chunk) + offset, found, part * sizeof(float));
  }
}

uint64_t Buffer::assign(const float* values, uint64_t start, uint64_t count) {
  if (start > floats_ || count > floats_ - start) throw std::invalid_argument("past the buffer");
  for (uint64_t done = 0, part; done < count; done += part) {
    const uint32_t chunk = (start + done) / chunk_floats_, offset = (start + done) % chunk_floats_;
    part = std::min<uint64_t>(chunk_floats_ - offset, count - done);
    const auto is_nan = [](float value) { return std::isnan(value); };
    if (std::all_of(values + done, values + done + part, is_nan)) continue;
    Stripe& stripe = stripe_of(chunk);
    StripeLock lock(stripe);
    if (!(stripe.pending & bit(chunk))) {
      std::fill_n(pending(chunk), chunk_floats_, NAN);
    } else if (!(stripe.pending_load & bit(chunk))) {
      fold_into_load(chunk);
    }
    ibsync::assign(pending(chunk) + offset, values + done, part);
    stripe.pending_load |= bit(chunk);
    stripe.pending |= bit(chunk);
    stripe.held_back &= ~bit(chunk);
  }
  const uint64_t ticket = ++control_->tickets;
  announce_change();
  return ticket;
}

void Buffer::fold_into_load(uint32_t chunk) {
  std::vector<float> scratch(chunk_floats_);
  std::copy_n(value(chunk, 0, chunk_floats_, scratch.data()), chunk_floats_, pending(chunk));
  stripe_of(chunk).pending_load |= bit(chunk);
}

void Buffer::announce_change() {
  ++control_->changes;
  if (control_->alone) return;
  for (uint32_t rail = 0; rail < control_->rails; ++rail) eventfd_write(doorbell(rail), 1);
}

uint64_t Buffer::flush(uint64_t ticket) {
  for (uint64_t flushed = control_->flushed; flushed < ticket;) {
    if (control_->flushed.compare_exchange_weak(flushed, ticket)) {
      announce_change();
      break;
    }
  }
  return ticket;
}

void Buffer::settle(uint32_t rail, uint64_t ticket, uint64_t delivered) {
  if (control_->settled[rail] >= ticket && control_->delivered[rail] >= delivered) return;
  control_->settled[rail] = std::max<uint64_t>(control_->settled[rail], ticket);
  control_->delivered[rail] = std::max<uint64_t>(control_->delivered[rail], delivered);
  wake_sleepers();
}

uint64_t Buffer::settled() const {
  uint64_t ticket = control_->tickets;
  if (control_->alone) return ticket;
  for (uint32_t rail = 0; rail < control_->rails; ++rail) {
    const uint64_t delivered = control_->delivered[rail];
    const bool flushing = delivered < control_->flushed;
    ticket = std::min<uint64_t>(ticket, flushing ? delivered : control_->settled[rail].load());
  }
  return ticket;
}

bool Buffer::wait_settled(uint64_t ticket, Nanoseconds timeout_ns) {
  const Nanoseconds deadline_ns = monotonic_ns() + timeout_ns;
  while (true) {
    const uint32_t wakeups = control_->wakeups;
    if (settled() >= ticket) return true;
    const Nanoseconds left_ns = deadline_ns - monotonic_ns();
    if (left_ns <= 0) return false;
    const timespec timeout = to_timespec(left_ns);
    ++control_->sleepers;
    syscall(SYS_futex, &control_->wakeups, FUTEX_WAIT, wakeups, &timeout);
    --control_->sleepers;
  }
}

void Buffer::wake_sleepers() {
  ++control_->wakeups;
  if (control_->sleepers) syscall(SYS_futex, &control_->wakeups, FUTEX_WAKE, INT_MAX);
}

}  // namespace ibsync
