#include "rc_link.h"

#include <arpa/inet.h>

#include <stdexcept>

namespace ibsync::collective {
namespace {

constexpr uint32_t kReturn = 1u << 31;  // In an immediate value: the rest counts slots given back.
constexpr uint32_t kInlineBytes = 188;

enum Request : uint64_t { kReceive, kData, kSlotsBack };

}  // namespace

RcLink::RcLink(std::shared_ptr<Port> port, size_t slot_bytes)
    : SlotLink(slot_bytes),
      resources_(port, memory_bytes(slot_bytes), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
                 2 * kDepth) {
  ibv_qp_init_attr wanted{};
  wanted.send_cq = wanted.recv_cq = resources_.completions();
  wanted.qp_type = IBV_QPT_RC;
  for (const uint32_t inline_bytes : {kInlineBytes, 0u}) {
    wanted.cap = {kDepth, kDepth, 1, 1, inline_bytes};
    queue_pair_.reset(ibv_create_qp(port->domain.get(), &wanted));
    inline_bytes_ = std::min(inline_bytes, wanted.cap.max_inline_data);
    if (queue_pair_) break;
  }
  check(queue_pair_.get(), "ibv_create_qp");

  ibv_qp_attr attributes{};
  attributes.pkey_index = port->pkey_index;
  attributes.port_num = port->number;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  move_to(queue_pair_.get(), IBV_QPS_INIT, attributes,
          IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  for (uint32_t i = 0; i < kDepth; ++i) post_receive();
  own_ = port->address_of(*queue_pair_);
  own_.ring = uintptr_t(resources_.memory());
  own_.ring_key = resources_.region().rkey;
}

void RcLink::connect(const std::string& address) {
  peer_ = Port::decode(address);
  ibv_qp_attr attributes{};
  attributes.ah_attr = resources_.port().route_to(peer_);
  attributes.path_mtu = ibv_mtu(own_.mtu < peer_.mtu ? own_.mtu : peer_.mtu);
  attributes.dest_qp_num = peer_.qp_number;
  attributes.rq_psn = peer_.first_sequence;
  attributes.max_dest_rd_atomic = attributes.max_rd_atomic = 1;
  attributes.min_rnr_timer = 12;
  move_to(queue_pair_.get(), IBV_QPS_RTR, attributes,
          IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  // Seven tries of about a second. Soft-RoCE takes a count of 7 to mean for ever.
  attributes.timeout = 18;
  attributes.retry_cnt = 6;
  attributes.rnr_retry = 7;
  attributes.sq_psn = own_.first_sequence;
  move_to(queue_pair_.get(), IBV_QPS_RTS, attributes,
          IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
              IBV_QP_MAX_QP_RD_ATOMIC);
}

bool RcLink::drained() {
  reap();
  return written_ == published_;
}

uint8_t* RcLink::outgoing(uint64_t number) const {
  return resources_.memory() + (kSlots + number % kSlots) * slot_bytes_;
}

uint8_t* RcLink::free_slot() {
  const auto full = [this] { return published_ - std::min(written_, regained_) == kSlots; };
  if (full()) reap();
  return full() ? nullptr : outgoing(published_);
}

void RcLink::publish(size_t bytes) {
  write(outgoing(published_), bytes, peer_.ring + published_ % kSlots * slot_bytes_, bytes);
  ++published_;
}

Bytes RcLink::full_slot() {
  if (released_ == arrived_) reap();
  if (released_ == arrived_) return {};
  return {resources_.memory() + released_ % kSlots * slot_bytes_, lengths_[released_ % kSlots]};
}

void RcLink::release() {
  ++released_;
  return_slots();
}

// The few that are held back cannot block the sender, which has all the others.
void RcLink::return_slots() {
  if (released_ - returned_ < kSlots / 4 || returns_under_way_ == kDepth - kSlots) return;
  write(nullptr, 0, peer_.ring, kReturn | uint32_t(released_ - returned_));
  returned_ = released_;
  ++returns_under_way_;
}

void RcLink::write(uint8_t* data, size_t bytes, uint64_t remote, uint32_t immediate) {
  ibv_sge part{uintptr_t(data), uint32_t(bytes), resources_.region().lkey};
  ibv_send_wr request{}, *refused;
  request.wr_id = bytes ? kData : kSlotsBack;
  request.sg_list = &part;
  request.num_sge = bytes > 0;
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  request.send_flags = IBV_SEND_SIGNALED | (bytes && bytes <= inline_bytes_ ? IBV_SEND_INLINE : 0);
  request.imm_data = htonl(immediate);
  request.wr.rdma = {remote, peer_.ring_key};
  check(ibv_post_send(queue_pair_.get(), &request, &refused), "ibv_post_send");
}

void RcLink::post_receive() {
  ibv_recv_wr request{kReceive, nullptr, nullptr, 0}, *refused;
  check(ibv_post_recv(queue_pair_.get(), &request, &refused), "ibv_post_recv");
}

void RcLink::reap() {
  ibv_wc completions[2 * kDepth];
  const int count = ibv_poll_cq(resources_.completions(), 2 * kDepth, completions);
  if (count < 0) throw std::runtime_error("the adapter is gone");
  for (const ibv_wc& completion : std::span(completions, count)) {
    if (completion.status != IBV_WC_SUCCESS) {
      throw std::runtime_error(std::string("verbs reports \"") +
                               ibv_wc_status_str(completion.status) +
                               "\". Check that RDMA reaches that machine (ibsync bench bw), and "
                               "--gid-index and --adapter");
    }
    if (completion.wr_id == kData) {
      ++written_;
    } else if (completion.wr_id == kSlotsBack) {
      --returns_under_way_;
    } else {
      post_receive();
      const uint32_t immediate = ntohl(completion.imm_data);
      if (immediate & kReturn) {
        regained_ += immediate & ~kReturn;
      } else {
        lengths_[arrived_++ % kSlots] = std::min<size_t>(immediate, slot_bytes_);
      }
    }
  }
  return_slots();
}

}  // namespace ibsync::collective
