// One end of a reliable connection, with registered memory that the other end may write to.
#pragma once

#include <optional>
#include <span>

#include "port.h"

namespace ibsync::collective {

class Connection {
 public:
  // `depth` writes may be under way, and as many receives may be posted.
  Connection(std::shared_ptr<Port> port, size_t bytes, uint32_t depth);

  std::string address() const;
  void connect(const std::string& address);

  uint8_t* memory() const { return memory_.get(); }
  // From an offset in this end's memory to one in the other's. Every write is signalled.
  void write(uint64_t id, size_t from, size_t to, size_t bytes, std::optional<uint32_t> immediate);
  void post_receive(uint64_t id);
  std::span<ibv_wc> poll(std::span<ibv_wc> room);  // Throws if any has failed.
  int arm();  // Returns the descriptor that the next completion makes readable.
  void disarm();

 private:
  struct [[gnu::packed]] Address {
    ibv_gid gid;
    uint32_t qp_number;
    uint32_t first_sequence;
    uint16_t lid;
    uint8_t mtu;  // An ibv_mtu.
    uint64_t memory;
    uint32_t memory_key;
  };

  // In the order of creation, so that each is destroyed before what it depends on.
  std::shared_ptr<Port> port_;
  Owned<uint8_t, std::free> memory_;
  Owned<ibv_mr, ibv_dereg_mr> region_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> events_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  Owned<ibv_qp, ibv_destroy_qp> queue_pair_;
  uint32_t inline_bytes_ = 0;
  Address own_{};
  Address peer_{};
};

}  // namespace ibsync::collective
