#include "connection.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>

namespace ibsync::collective {
namespace {

constexpr uint32_t kInlineBytes = 188;
constexpr int kRouteTries = 6;
constexpr std::chrono::milliseconds kRoutePause(100);  // Times the number of tries so far.

// On RoCE this resolves the peer's address, which times out after a second if ARP is slow or lost.
void move_to_receiving(ibv_qp* queue_pair, const ibv_qp_attr& attributes) {
  for (int tries = 1;; ++tries) {
    try {
      return move_to(queue_pair, IBV_QPS_RTR, attributes,
                     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    } catch (const std::system_error& error) {
      if (error.code().value() != ETIMEDOUT || tries == kRouteTries) throw;
    }
    std::this_thread::sleep_for(tries * kRoutePause);
  }
}

}  // namespace

Connection::Connection(std::shared_ptr<Port> port, size_t bytes, uint32_t depth) : port_(port) {
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  bytes = (bytes + page_bytes - 1) / page_bytes * page_bytes;
  memory_.reset(check(static_cast<uint8_t*>(std::aligned_alloc(page_bytes, bytes)), "malloc"));
  std::memset(memory(), 0, bytes);
  const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  region_.reset(register_memory(port->domain.get(), memory(), bytes, access));
  events_.reset(check(ibv_create_comp_channel(port->context.get()), "ibv_create_comp_channel"));
  fcntl(events_->fd, F_SETFL, O_NONBLOCK);
  completions_.reset(check(ibv_create_cq(port->context.get(), 2 * depth, nullptr, events_.get(), 0),
                           "ibv_create_cq"));
  for (const uint32_t inline_bytes : {kInlineBytes, 0u}) {
    inline_bytes_ = inline_bytes;
    queue_pair_.reset(port->create_reliable(completions_.get(), depth, inline_bytes_));
    if (queue_pair_) break;
  }
  check(queue_pair_.get(), "ibv_create_qp");

  ibv_qp_attr attributes{};
  attributes.pkey_index = port->addressing.pkey_index;
  attributes.port_num = port->addressing.port;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  move_to(queue_pair_.get(), IBV_QPS_INIT, attributes,
          IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  own_ = {port->gid,
          queue_pair_->qp_num,
          std::random_device()() & 0xffffff,
          port->attributes.lid,
          uint8_t(port->attributes.active_mtu),
          uintptr_t(memory()),
          region_->rkey};
}

std::string Connection::address() const {
  return {reinterpret_cast<const char*>(&own_), sizeof own_};
}

void Connection::connect(const std::string& address) {
  if (address.size() != sizeof peer_) throw std::invalid_argument("not a verbs address");
  std::memcpy(&peer_, address.data(), sizeof peer_);
  ibv_qp_attr attributes{};
  attributes.ah_attr = port_->route_to(peer_.gid, peer_.lid);
  attributes.path_mtu = ibv_mtu(own_.mtu < peer_.mtu ? own_.mtu : peer_.mtu);
  attributes.dest_qp_num = peer_.qp_number;
  attributes.rq_psn = peer_.first_sequence;
  attributes.max_dest_rd_atomic = attributes.max_rd_atomic = 1;
  attributes.min_rnr_timer = 12;
  move_to_receiving(queue_pair_.get(), attributes);
  // Seven tries of about a second. Soft-RoCE takes a count of 7 to mean for ever.
  attributes.timeout = 18;
  attributes.retry_cnt = 6;
  attributes.rnr_retry = 7;
  attributes.sq_psn = own_.first_sequence;
  move_to(queue_pair_.get(), IBV_QPS_RTS, attributes,
          IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
              IBV_QP_MAX_QP_RD_ATOMIC);
}

void Connection::write(uint64_t id, size_t from, size_t to, size_t bytes,
                       std::optional<uint32_t> immediate) {
  ibv_sge part{uintptr_t(memory() + from), uint32_t(bytes), region_->lkey};
  ibv_send_wr request{}, *refused;
  request.wr_id = id;
  request.sg_list = &part;
  request.num_sge = bytes > 0;
  request.opcode = immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
  request.send_flags = IBV_SEND_SIGNALED | (bytes && bytes <= inline_bytes_ ? IBV_SEND_INLINE : 0);
  request.imm_data = htonl(immediate.value_or(0));
  request.wr.rdma = {peer_.memory + to, peer_.memory_key};
  check(ibv_post_send(queue_pair_.get(), &request, &refused), "ibv_post_send");
}

void Connection::post_receive(uint64_t id) {
  ibv_recv_wr request{id, nullptr, nullptr, 0}, *refused;
  check(ibv_post_recv(queue_pair_.get(), &request, &refused), "ibv_post_recv");
}

std::span<ibv_wc> Connection::poll(std::span<ibv_wc> room) {
  const int count = ibv_poll_cq(completions_.get(), room.size(), room.data());
  if (count < 0) throw std::runtime_error("the adapter is gone");
  for (const ibv_wc& completion : room.first(count)) {
    if (completion.status == IBV_WC_SUCCESS) continue;
    throw std::runtime_error(std::string("verbs reports \"") +
                             ibv_wc_status_str(completion.status) +
                             "\". Check that RDMA reaches that machine (ibsync doctor), and "
                             "--gid-index and --adapter");
  }
  return room.first(count);
}

int Connection::arm() {
  check(ibv_req_notify_cq(completions_.get(), 0), "ibv_req_notify_cq");
  return events_->fd;
}

void Connection::disarm() {
  ibv_cq* queue;
  void* unused;
  while (ibv_get_cq_event(events_.get(), &queue, &unused) == 0) ibv_ack_cq_events(queue, 1);
}

}  // namespace ibsync::collective
