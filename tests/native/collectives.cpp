// Collectives over each kind of link but verbs, with the ranks as threads of one process.
#include <sys/mman.h>

#include <array>
#include <numeric>

#include "collective/communicator.h"
#include "collective/datagram_mux.h"
#include "collective/sealed_tcp_link.h"
#include "collective/shm_link.h"
#include "collective/tcp_link.h"
#include "loopback.h"
#include "probe/prober.h"

using namespace ibsync;
using namespace ibsync::collective;

namespace {

constexpr int kRanks = 3;
constexpr Nanoseconds kTimeout = 120 * kSecond;
enum class Medium { kStream, kSealedStream, kShared, kSealedSlots, kDatagrams };

// Loses every seventh datagram that it is given.
class LossyChannel final : public Channel {
 public:
  explicit LossyChannel(std::shared_ptr<Channel> inner) : inner_(std::move(inner)) {}
  void set_peer(int slot, const std::string& address) override { inner_->set_peer(slot, address); }
  void send(std::span<const Datagram> datagrams) override {
    for (const Datagram& each : datagrams) {
      if (++sent_ % 7) inner_->send({&each, 1});
    }
  }
  bool receive(Receiver& receiver) override { return inner_->receive(receiver); }
  void wait(int doorbell_fd, Nanoseconds timeout_ns) override {
    inner_->wait(doorbell_fd, timeout_ns);
  }

 private:
  const std::shared_ptr<Channel> inner_;
  uint64_t sent_ = 0;
};

std::array<int, 2> socket_pair() {
  std::array<int, 2> fds;
  require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds.data()), "no socket pair");
  return fds;
}

std::shared_ptr<Records> records_of(int side) {
  const std::string keys[] = {std::string(32, 'a'), std::string(32, 'b')};
  return std::make_shared<Records>(stand_in_cipher(), keys[side], keys[1 - side]);
}

struct Group {
  explicit Group(Medium medium) {
    for (int rank = 0; rank < kRanks; ++rank) {
      const std::vector<std::string> names{"rank 0", "rank 1", "rank 2"};
      ranks[rank] = std::make_unique<Communicator>(rank, names, kTimeout);
      if (medium != Medium::kDatagrams) continue;
      const auto channel = std::make_shared<LossyChannel>(open_channel(rank, routes[rank]));
      muxes[rank] = std::make_unique<DatagramMux>(channel, 7, rank, kTimeout);
    }
    for (int low = 0; low < kRanks; ++low) {
      for (int high = low + 1; high < kRanks; ++high) {
        const auto links = connect(medium, low, high);
        const auto control = socket_pair();
        ranks[low]->add_link(high, links[0], control[0], records_of(0));
        ranks[high]->add_link(low, links[1], control[1], records_of(1));
      }
    }
  }

  std::array<std::shared_ptr<Link>, 2> connect(Medium medium, int low, int high) {
    if (medium == Medium::kDatagrams) {
      return {muxes[low]->open_link(high, routes[high], 1400, 64),
              muxes[high]->open_link(low, routes[low], 1400, 64)};
    }
    if (medium == Medium::kStream) {
      const auto fds = socket_pair();
      return {std::make_shared<TcpLink>(fds[0]), std::make_shared<TcpLink>(fds[1])};
    }
    if (medium == Medium::kSealedStream) {
      const auto fds = socket_pair();
      const int bytes = 20'000;  // So that records go in parts.
      setsockopt(fds[0], SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
      return {std::make_shared<SealedTcpLink>(fds[0], records_of(0)),
              std::make_shared<SealedTcpLink>(fds[1], records_of(1))};
    }
    const int memory = memfd_create("link", 0);
    require(!ftruncate(memory, ShmLink::memory_bytes()), "no shared memory");
    const int bells[] = {eventfd(0, EFD_NONBLOCK), eventfd(0, EFD_NONBLOCK)};
    const auto near = std::make_shared<ShmLink>(dup(memory), dup(bells[0]), dup(bells[1]), 0);
    const auto far = std::make_shared<ShmLink>(memory, bells[1], bells[0], 1);
    if (medium == Medium::kSealedSlots) {  // As on a reliable connection.
      near->seal_with(records_of(0));
      far->seal_with(records_of(1));
    }
    return {near, far};
  }

  template <typename Work>
  void on_each_rank(Work work) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < kRanks; ++rank) threads.emplace_back(work, rank);
  }

  std::string routes[kRanks];
  std::unique_ptr<DatagramMux> muxes[kRanks];
  std::unique_ptr<Communicator> ranks[kRanks];
};

// A ring's reduce-scatter into scratch, a local copy to the output, and an all-gather.
std::shared_ptr<Plan> ring_all_reduce(int rank) {
  const int next = (rank + 1) % kRanks, previous = (rank + kRanks - 1) % kRanks;
  const auto chunk = [&](int back) { return uint32_t(rank + 2 * kRanks - back) % kRanks; };
  const auto in = [&](int back) { return Slot{kInput, chunk(back)}; };
  const auto out = [&](int back) { return Slot{kOutput, chunk(back)}; };
  const Slot first{kScratch, 0}, second{kScratch, 1};
  const std::vector<Step> steps{{next, in(0), {}, {}, {}},      {previous, {}, first, in(1), {}},
                                {next, first, {}, {}, {1}},     {previous, {}, second, in(2), {}},
                                {-1, second, out(2), {}, {3}},  {next, out(2), {}, {}, {4}},
                                {previous, {}, out(0), {}, {}}, {next, out(0), {}, {}, {6}},
                                {previous, {}, out(1), {}, {}}};
  return std::make_shared<Plan>(steps, next, previous);
}

// Sums `count` whole numbers for each chunk, and checks the result.
void all_reduce(
    Communicator& self, int rank, size_t count, size_t tile_bytes, size_t burst,
    const Communicator::OnStall& on_stall = [](auto, auto&) {}) {
  Call call{ring_all_reduce(rank), find_arithmetic("int32", "sum"), 4 * count, tile_bytes, burst};
  std::snprintf(call.header.signature, sizeof call.header.signature, "all_reduce(%zu)", count);
  std::vector<int32_t> input(kRanks * count), output(input.size());
  std::iota(input.begin(), input.end(), rank);
  self.run(call, {reinterpret_cast<uint8_t*>(input.data()), 4 * input.size()},
           {reinterpret_cast<uint8_t*>(output.data()), 4 * output.size()}, on_stall);
  for (size_t i = 0; i < output.size(); ++i) {
    require(output[i] == int32_t(kRanks * i + 3), "a sum is wrong");
  }
}

template <typename Work>
void require_failure(const std::string& words, Work work) {
  try {
    work();
  } catch (const GroupFailure& failure) {
    return require(std::string(failure.what()).find(words) != std::string::npos, failure.what());
  }
  require(false, "a call that cannot succeed has returned");
}

void check_sums(Medium medium) {
  Group group(medium);
  group.on_each_rank([&](int rank) {
    for (const size_t count : {0, 1, 17, 4099, 150'001}) {
      all_reduce(*group.ranks[rank], rank, count, 64 << 10, 1);
      all_reduce(*group.ranks[rank], rank, count, 4160, 3);
    }
    group.ranks[rank]->close();
  });
}

void check_mismatch(Medium medium) {
  Group group(medium);
  group.on_each_rank([&](int rank) {
    require_failure("do not match",
                    [&] { all_reduce(*group.ranks[rank], rank, rank ? 5 : 9000, 4096, 1); });
  });
}

// Rank 2 makes no call. It aborts rank 0's from its own thread, once that is waiting.
void check_abort(Medium medium) {
  Group group(medium);
  std::atomic<bool> waiting = false;
  group.on_each_rank([&](int rank) {
    if (rank == 2) {
      waiting.wait(false);
      return group.ranks[0]->abort("it was aborted");
    }
    require_failure("it was aborted", [&] {
      all_reduce(*group.ranks[rank], rank, 4099, 4096, 1, [&](auto, auto&) {
        waiting = true;
        waiting.notify_all();
      });
    });
  });
}

// Every type and operation, on values that are not aligned and end where their memory does.
void check_arithmetic() {
  int found = 0;
  for (const char* type : {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16",
                           "uint16", "int32", "uint32", "int64", "uint64"}) {
    for (const char* operation : {"sum", "mean", "prod", "min", "max", "and", "or", "xor"}) {
      Arithmetic arithmetic;
      try {
        arithmetic = find_arithmetic(type, operation);
      } catch (const std::invalid_argument&) {
        continue;
      }
      ++found;
      const size_t count = 131, bytes = 1 + count * arithmetic.element_bytes;
      std::vector<uint8_t> first(bytes), second(bytes), one_way(bytes), other_way(bytes);
      for (size_t i = 0; i < bytes; ++i) first[i] = rand(), second[i] = rand();
      arithmetic.combine(&one_way[1], &first[1], &second[1], count);
      arithmetic.combine(&other_way[1], &second[1], &first[1], count);
      require(one_way == other_way, "the order of the operands changes a result");
      if (arithmetic.divide) arithmetic.divide(&one_way[1], count, 3);
    }
  }
  require(found == 78, "operations are missing");
}

// A change to any byte of a record, or to its size, breaks the link or leaves it waiting.
void check_forgery() {
  const std::vector<uint8_t> message(100, 7);
  for (size_t at = 0; at < 4 + message.size() + kTagBytes; ++at) {
    const auto there = socket_pair(), back = socket_pair();
    const Descriptor tap(there[1]), feed(back[0]);
    SealedTcpLink sender(there[0], records_of(0)), receiver(back[1], records_of(1));
    require(sender.send({}, message) == message.size(), "a record was not taken");
    uint8_t wire[200];
    const ssize_t bytes = read(tap, wire, sizeof wire);
    require(write(feed, wire, bytes) == bytes, "no write");
    require(std::ranges::equal(receiver.peek(1000, 1), message), "a record did not open");
    receiver.consume(message.size());
    if (at) {  // The first round repeats the record instead.
      sender.send({}, message);
      require(read(tap, wire, sizeof wire) == bytes, "no read");
      wire[at] ^= 1;
    }
    require(write(feed, wire, bytes) == bytes, "no write");
    try {
      require(receiver.peek(1000, 1).empty() && at && at < 4, "a forgery has passed");
    } catch (const std::runtime_error&) {
    }
  }
}

void check_prober() {
  std::string routes[2];
  const auto near = std::make_shared<LossyChannel>(open_channel(0, routes[0]));
  Prober sender(near, 7, 0), receiver(open_channel(1, routes[1]), 7, 1);
  sender.set_peer(1, routes[1]);
  receiver.set_peer(0, routes[0]);
  require(sender.measure(1, {1400, 1, kMillisecond, 0, 1}).timed_out, "nobody could have answered");
  const std::jthread thread([&](std::stop_token stop) {
    while (!stop.stop_requested()) receiver.serve(kMillisecond);
  });
  const auto counted = sender.measure(1, {1400, 16, kTimeout, 0, 20, 7});
  require(counted.posted_ns.size() == 20 && counted.completed_ns.size() == 20, "messages are left");
  require(counted.sent == 140, "polls count as data");
  require(counted.arrived > 70 && counted.arrived < 140, "the loss is not seen");
  const auto timed = sender.measure(1, {1400, 1, kTimeout, kMillisecond});
  require(!timed.timed_out && timed.sent && timed.round_trip_ns, "no round trip is measured");
}

}  // namespace

int main() {
  check_arithmetic();
  check_forgery();
  check_prober();
  for (const Medium medium : {Medium::kStream, Medium::kSealedStream, Medium::kShared,
                              Medium::kSealedSlots, Medium::kDatagrams}) {
    check_sums(medium);
    check_mismatch(medium);
    check_abort(medium);
  }
  std::puts("exact");
}
