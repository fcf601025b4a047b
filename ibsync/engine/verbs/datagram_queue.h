// An unreliable-datagram queue pair with its two rings, which can be repaired after any error.
//
// Sends leave in chains. Only the last of each group of them is signalled, and its completion frees
// the group's slots. A send that fails is completed too, as are all those that follow it, so no
// group is ever left waiting.
#pragma once

#include <span>
#include <vector>

#include "channel.h"
#include "device.h"
#include "incidents.h"

namespace ibsync {

class DatagramQueue {
 public:
  static constexpr uint32_t kBatch = 64;  // The most requests in a chain, or completions in a poll.

  // What a channel's queues have in common.
  struct Shape {
    ibv_pd* domain;
    ibv_cq* sends;
    ibv_cq* receives;
    uint32_t memory_key;
    uint8_t port;
    uint32_t mtu_bytes;
    uint32_t receive_depth;
    uint32_t send_depth;  // A power of two.
    bool signals_all;

    uint32_t slot_bytes() const { return mtu_bytes + 64; }  // A cache line for the routing header.
    size_t memory_bytes() const { return size_t{receive_depth + send_depth} * slot_bytes(); }
  };

  // `index`, 0 or 1, tells its completions from those of the other queue.
  DatagramQueue(const Shape& shape, uint8_t* memory, int index, uint16_t pkey_index,
                Incidents& incidents);

  static int index_of(const ibv_wc& completion) { return completion.wr_id >> 32 & 1; }
  ibv_qp* queue_pair() const { return queue_pair_.get(); }

  bool is_halted() const { return is_halted_; }  // Until `repair`, it takes no sends.
  bool is_full() const { return written_ - freed_ == shape_.send_depth; }
  // Writes the datagram to a slot. It leaves with a full chain, or at `post_sends`.
  void add_send(const Datagram& datagram, ibv_ah* handle, uint32_t qp_number, uint32_t qkey);
  void post_sends();
  void complete_send(const ibv_wc& completion);

  // The datagram, or nothing if the receive failed. It stays valid until `post_receives`, which
  // must follow within kBatch completions.
  Bytes complete_receive(const ibv_wc& completion);
  void post_receives();

  // Does what the errors so far call for.
  void repair();
  void suspect() { is_suspect_ = true; }
  // Has `repair` move it to the index that its partition now has in the port's table.
  void follow_partition();
  // Drops all that is under way, and starts afresh under the same number.
  void restart();

 private:
  uint8_t* slot_memory(uint32_t slot) const { return memory_ + size_t{slot} * shape_.slot_bytes(); }
  uint64_t request_id(uint32_t number) const { return uint64_t{tag_} << 32 | number; }
  bool is_current(const ibv_wc& completion) const { return completion.wr_id >> 32 == tag_; }
  void start();
  void add_receive(uint32_t slot);
  void fail(const char* counter, const char* request, ibv_wc_status status);
  void halt(const char* call, int error);

  const Shape shape_;
  uint8_t* const memory_;  // The receive slots, then the send slots.
  Incidents& incidents_;
  const uint32_t group_size_;
  Owned<ibv_qp, ibv_destroy_qp> queue_pair_;
  uint32_t tag_;  // The index, plus two for each restart. Earlier completions may still come.
  uint16_t pkey_index_;
  __be16 pkey_ = 0;
  bool is_suspect_ = false;
  bool is_halted_ = false;

  uint32_t written_ = 0;  // Counts of sends, which wrap around.
  uint32_t freed_ = 0;
  std::vector<bool> group_is_done_;  // EFA does not promise to complete sends in order.
  uint32_t chained_sends_ = 0;
  uint32_t chained_receives_ = 0;
  ibv_sge send_parts_[kBatch];
  ibv_send_wr sends_[kBatch];
  ibv_sge receive_parts_[kBatch];
  ibv_recv_wr receives_[kBatch];
};

}  // namespace ibsync
