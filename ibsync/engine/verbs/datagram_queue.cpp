#include "datagram_queue.h"

#include <rdma/rdma_cma.h>

#include <bit>
#include <stdexcept>
#include <utility>

namespace ibsync {
namespace {

// Every receive starts with room for a routing header. The datagram then starts a cache line.
constexpr uint32_t kGrhBytes = 40, kGrhOffset = 64 - kGrhBytes;

// Posts the first `count` requests in one call, and sets `count` to 0. Returns the call's error.
template <class Request>
int post_chain(int (*post)(ibv_qp*, Request*, Request**), ibv_qp* queue_pair, Request* requests,
               uint32_t& count) {
  if (!count) return 0;
  for (uint32_t i = 1; i < count; ++i) requests[i - 1].next = &requests[i];
  requests[std::exchange(count, 0) - 1].next = nullptr;
  Request* refused;
  return post(queue_pair, requests, &refused);
}

}  // namespace

DatagramQueue::DatagramQueue(const Shape& shape, uint8_t* memory, int index, uint16_t pkey_index,
                             Incidents& incidents)
    : shape_(shape),
      memory_(memory),
      incidents_(incidents),
      group_size_(shape.signals_all ? 1 : std::clamp(shape.send_depth / 4, 1u, kBatch)),
      tag_(index),
      pkey_index_(pkey_index) {
  if (!std::has_single_bit(shape.send_depth)) {
    throw std::invalid_argument("the send depth is not a power of two");
  }
  for (uint32_t i = 0; i < kBatch; ++i) {
    send_parts_[i] = receive_parts_[i] = {0, kGrhBytes + shape.mtu_bytes, shape.memory_key};
    sends_[i] = {};
    sends_[i].sg_list = &send_parts_[i];
    sends_[i].num_sge = 1;
    sends_[i].opcode = IBV_WR_SEND;
    receives_[i] = {0, nullptr, &receive_parts_[i], 1};
  }
  ibv_qp_init_attr wanted{};
  wanted.send_cq = shape.sends;
  wanted.recv_cq = shape.receives;
  wanted.cap = {shape.send_depth, shape.receive_depth, 1, 1, 0};
  wanted.qp_type = IBV_QPT_UD;
  queue_pair_.reset(check(ibv_create_qp(shape.domain, &wanted), "ibv_create_qp"));
  if (ibv_query_pkey(shape.domain->context, shape.port, pkey_index, &pkey_)) pkey_ = 0;
  start();
}

void DatagramQueue::start() {
  written_ = freed_ = chained_sends_ = chained_receives_ = 0;
  group_is_done_.assign(shape_.send_depth / group_size_, false);
  ibv_qp_attr attributes{};
  attributes.pkey_index = pkey_index_;
  attributes.port_num = shape_.port;
  attributes.qkey = RDMA_UDP_QKEY;
  move_to(queue_pair(), IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  for (uint32_t slot = 0; slot < shape_.receive_depth; ++slot) {
    add_receive(slot);
    if (chained_receives_ < kBatch && slot + 1 < shape_.receive_depth) continue;
    check(post_chain(ibv_post_recv, queue_pair(), receives_, chained_receives_), "ibv_post_recv");
  }
  move_to(queue_pair(), IBV_QPS_RTR, {}, 0);
  move_to(queue_pair(), IBV_QPS_RTS, {}, IBV_QP_SQ_PSN);
}

void DatagramQueue::add_send(const Datagram& datagram, ibv_ah* handle, uint32_t qp_number,
                             uint32_t qkey) {
  // Some devices report success for an oversized send, and send nothing.
  const size_t bytes = datagram.size();
  if (bytes > shape_.mtu_bytes) throw std::length_error("a datagram exceeds the RDMA MTU");
  uint8_t* slot = slot_memory(shape_.receive_depth + (written_ & (shape_.send_depth - 1)));
  datagram.write(slot);
  send_parts_[chained_sends_].addr = uintptr_t(slot);
  send_parts_[chained_sends_].length = bytes;
  ibv_send_wr& request = sends_[chained_sends_];
  request.wr_id = request_id(written_++);
  request.send_flags = written_ & (group_size_ - 1) ? 0 : IBV_SEND_SIGNALED;
  request.wr.ud = {handle, qp_number, qkey};
  if (++chained_sends_ == kBatch) post_sends();
}

void DatagramQueue::post_sends() {
  if (const int error = post_chain(ibv_post_send, queue_pair(), sends_, chained_sends_)) {
    halt("ibv_post_send", error);
  }
}

void DatagramQueue::complete_send(const ibv_wc& completion) {
  if (!is_current(completion)) return;
  if (completion.status != IBV_WC_SUCCESS) fail("send_errors", "send", completion.status);
  const auto is_done = [this](uint32_t number) {
    return group_is_done_[(number & (shape_.send_depth - 1)) / group_size_];
  };
  const uint32_t number = completion.wr_id;
  if ((number + 1) & (group_size_ - 1)) return;
  is_done(number) = true;
  for (; is_done(freed_); freed_ += group_size_) is_done(freed_) = false;
}

Bytes DatagramQueue::complete_receive(const ibv_wc& completion) {
  if (!is_current(completion)) return {};
  const uint32_t slot = completion.wr_id;
  is_halted_ |= completion.status == IBV_WC_WR_FLUSH_ERR;  // It would only be flushed again.
  if (!is_halted_) add_receive(slot);
  if (completion.status != IBV_WC_SUCCESS) {
    fail("receive_errors", "receive", completion.status);  // A stranger's long datagram can do it.
    return {};
  }
  if (completion.byte_len <= kGrhBytes) return {};
  return {slot_memory(slot) + kGrhOffset + kGrhBytes, completion.byte_len - kGrhBytes};
}

void DatagramQueue::add_receive(uint32_t slot) {
  receive_parts_[chained_receives_].addr = uintptr_t(slot_memory(slot) + kGrhOffset);
  receives_[chained_receives_++].wr_id = request_id(slot);
}

void DatagramQueue::post_receives() {
  if (const int error = post_chain(ibv_post_recv, queue_pair(), receives_, chained_receives_)) {
    halt("ibv_post_recv", error);
  }
}

void DatagramQueue::fail(const char* counter, const char* request, ibv_wc_status status) {
  is_suspect_ = true;
  if (status == IBV_WC_WR_FLUSH_ERR) return;  // It only follows another's failure.
  incidents_.count(counter);
  incidents_.tell(std::string("has lost a datagram: a ") + request + " failed (" +
                  ibv_wc_status_str(status) + ")");
}

void DatagramQueue::halt(const char* call, int error) {
  is_halted_ = true;
  const std::string cause = std::generic_category().message(error > 0 ? error : errno);
  incidents_.tell(std::string("has lost datagrams (") + call + ": " + cause + ")");
}

void DatagramQueue::repair() {
  if (is_halted_) return restart();
  if (!is_suspect_) return;
  // The query also updates the state that the driver has cached, by which it picks the transition.
  ibv_qp_attr attributes{};
  ibv_qp_init_attr unused;
  check(ibv_query_qp(queue_pair(), &attributes, IBV_QP_STATE, &unused), "ibv_query_qp");
  if (attributes.qp_state == IBV_QPS_SQE) {
    is_halted_ = true;  // If this fails, a restart follows.
    move_to(queue_pair(), IBV_QPS_RTS, {}, 0);
  } else if (attributes.qp_state != IBV_QPS_RTS) {
    restart();
  }
  is_suspect_ = is_halted_ = false;
}

void DatagramQueue::follow_partition() {
  const int index = pkey_ ? ibv_get_pkey_index(shape_.domain->context, shape_.port, pkey_) : -1;
  if (index >= 0 && std::exchange(pkey_index_, index) != index) is_halted_ = true;
}

void DatagramQueue::restart() {
  is_halted_ = true;
  move_to(queue_pair(), IBV_QPS_RESET, {}, 0);
  tag_ += 2;
  start();
  is_suspect_ = is_halted_ = false;
  incidents_.count("queue_restarts");
}

}  // namespace ibsync
