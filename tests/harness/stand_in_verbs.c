// A stand-in for libibverbs and librdmacm: adapters in one process, joined through memory.
// stand_in.py loads it. It has the failures of real adapters that Soft-RoCE lacks, and counters.
//
// As on mlx5, a send's slot is freed only when a completion at or after it is polled, a failed send
// leaves the queue in SQE, and a change of state starts from the state that the driver has cached.
// Reliable connections carry nothing. A call that a real adapter would not bear ends the process.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { kAdapters = 10, kMostObjects = 4096, kGrhBytes = 40, kMulticastQp = 0xffffff };

// `Adapter` in stand_in.py has the same fields, and says what they mean.
struct Adapter {
  long is_roce, is_down, is_isolated, lid, gid_index, pkey_index, inline_bytes, holds_sends;
  long failing_routes, route_delay_us, failing_sends, failing_receives, receive_is_fatal, in_group;
  long route_tries, joins, relaxed_regions, first_touch_cores, inline_sends;
  long sl, traffic_class, group_sl, group_traffic_class, group_rate;
  long sends, sent_bytes, signalled, post_sends, post_receives, polls, notifies, is_timed, own_ns;
} adapters[kAdapters];

struct Context {
  struct ibv_context base;
  int event_writer;
};

struct Handle {
  struct ibv_ah base;
  struct ibv_ah_attr route;
  int sends;  // Under way.
};

struct Request {
  uint64_t id;
  struct ibv_sge part;
  struct Handle* handle;
  uint32_t qp_number, is_signalled;
};

struct Queue {
  struct ibv_qp base;  // Its state is the cached one.
  enum ibv_qp_state state;
  struct ibv_qp_cap size;
  uint16_t pkey_index;
  union ibv_gid group;
  struct Request *sends, *receives;
  uint64_t sends_posted, sends_done, sends_freed, receives_posted, receives_done;
};

struct Completions {
  struct ibv_cq base;
  struct Entry {
    struct ibv_wc completion;
    uint64_t frees;  // How many of its queue's sends.
  }* entries;
  uint64_t added, polled;
  int is_armed;
};

struct Channel {
  struct ibv_comp_channel base;
  struct ibv_cq* completions;
};

struct GroupEvents {
  struct rdma_event_channel base;
  struct rdma_cm_event event;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device devices[kAdapters], *device_list[kAdapters + 1];
static struct Context* contexts[kMostObjects];
static struct Queue* queues[kMostObjects];  // By number.
static int context_count, queue_count = 1;

#define NEW(type) ((type*)calloc(1, sizeof(type)))

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "A real adapter would not bear this: %s\n", what);
  abort();
}

static struct Adapter* adapter_of(struct ibv_context* context) {
  return &adapters[context->device - devices];
}

static long thread_ns(const struct Adapter* adapter) {
  struct timespec now = {0, 0};
  if (adapter->is_timed) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static long enter(const struct Adapter* adapter) {
  const long began_ns = thread_ns(adapter);
  pthread_mutex_lock(&mutex);
  return began_ns;
}

static int leave(struct Adapter* adapter, long began_ns, int result) {
  pthread_mutex_unlock(&mutex);
  __atomic_fetch_add(&adapter->own_ns, thread_ns(adapter) - began_ns, __ATOMIC_RELAXED);
  return result;
}

static int take(long* count) { return *count > 0 && (*count)--; }

// The fabric

static void complete(struct ibv_cq* base, struct ibv_wc completion, uint64_t frees) {
  struct Completions* queue = (struct Completions*)base;
  require(queue->added - queue->polled < (uint64_t)base->cqe, "a completion queue overran");
  queue->entries[queue->added++ % base->cqe] = (struct Entry){completion, frees};
  if (queue->is_armed) eventfd_write(base->channel->fd, 1);
  queue->is_armed = 0;
}

static void complete_receive(struct Queue* queue, int status, uint32_t bytes, uint16_t lid) {
  const uint64_t id = queue->receives[queue->receives_done++ % queue->size.max_recv_wr].id;
  const struct ibv_wc completion = {
      .wr_id = id, .status = status, .byte_len = bytes, .qp_num = queue->base.qp_num, .slid = lid};
  complete(queue->base.recv_cq, completion, 0);
}

static void flush_receives(struct Queue* queue) {
  while (queue->state == IBV_QPS_ERR && queue->receives_done < queue->receives_posted) {
    complete_receive(queue, IBV_WC_WR_FLUSH_ERR, 0, 0);
  }
}

static int is_connected(const struct Queue* queue) {
  const struct Adapter* adapter = adapter_of(queue->base.context);
  return !adapter->is_down && !adapter->is_isolated && adapter->gid_index >= 0 &&
         queue->pkey_index == adapter->pkey_index;
}

static void deliver(const struct Adapter* from, const struct ibv_sge* part, struct Queue* queue) {
  struct Adapter* to = adapter_of(queue->base.context);
  if (!is_connected(queue) || to->is_roce != from->is_roce || queue->state < IBV_QPS_RTR ||
      queue->receives_done == queue->receives_posted) {
    return;
  }
  if (take(&to->failing_receives)) {
    complete_receive(queue, IBV_WC_LOC_LEN_ERR, 0, 0);
    if (to->receive_is_fatal) queue->state = IBV_QPS_ERR;
    return flush_receives(queue);
  }
  const uint64_t next = queue->receives_done % queue->size.max_recv_wr;
  const struct ibv_sge* room = &queue->receives[next].part;
  require(kGrhBytes + part->length <= room->length, "a receive was too short");
  // Not memmove, whose bytes the benchmark counts.
  bcopy((void*)part->addr, (char*)room->addr + kGrhBytes, part->length);
  complete_receive(queue, IBV_WC_SUCCESS, kGrhBytes + part->length, from->lid);
}

static void transmit(struct Queue* queue, const struct Request* send) {
  struct Adapter* from = adapter_of(queue->base.context);
  const struct ibv_ah_attr* route = &send->handle->route;
  if (!is_connected(queue) || (from->is_roce && route->grh.sgid_index != from->gid_index)) return;
  if (send->qp_number != kMulticastQp) {
    from->sl = route->sl, from->traffic_class = route->grh.traffic_class;
    struct Queue* to = queues[send->qp_number];
    if (to && route->dlid == adapter_of(to->base.context)->lid) deliver(from, &send->part, to);
    return;
  }
  from->group_sl = route->sl, from->group_traffic_class = route->grh.traffic_class;
  from->group_rate = route->static_rate;
  for (int number = 1; number < queue_count; ++number) {
    struct Queue* to = queues[number];
    if (to && to != queue && adapter_of(to->base.context)->in_group &&
        !memcmp(&to->group, &route->grh.dgid, sizeof to->group)) {
      deliver(from, &send->part, to);
    }
  }
}

static void run_sends(struct Queue* queue) {
  struct Adapter* adapter = adapter_of(queue->base.context);
  while (!adapter->holds_sends && queue->sends_done < queue->sends_posted) {
    const struct Request* send = &queue->sends[queue->sends_done++ % queue->size.max_send_wr];
    int status = queue->state == IBV_QPS_RTS ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR;
    if (!status && take(&adapter->failing_sends)) {
      status = IBV_WC_LOC_QP_OP_ERR;
      queue->state = IBV_QPS_SQE;
    }
    if (send->handle && !status) transmit(queue, send);
    if (send->handle) --send->handle->sends;
    const struct ibv_wc done = {.wr_id = send->id, .status = status, .qp_num = queue->base.qp_num};
    if (status || send->is_signalled) complete(queue->base.send_cq, done, queue->sends_done);
  }
}

static void drop_requests(struct Queue* queue) {
  for (; queue->sends_done < queue->sends_posted; ++queue->sends_done) {
    struct Handle* handle = queue->sends[queue->sends_done % queue->size.max_send_wr].handle;
    if (handle) --handle->sends;
  }
  queue->sends_freed = queue->sends_posted;
  queue->receives_done = queue->receives_posted;
}

// The data path

static int post_send(struct ibv_qp* base, struct ibv_send_wr* send, struct ibv_send_wr** refused) {
  struct Queue* queue = (struct Queue*)base;
  struct Adapter* adapter = adapter_of(base->context);
  const long began_ns = enter(adapter);
  for (++adapter->post_sends; send; send = send->next) {
    require(queue->sends_posted - queue->sends_freed < queue->size.max_send_wr, "too many sends");
    const struct ibv_sge part = send->num_sge ? *send->sg_list : (struct ibv_sge){0};
    if (send->send_flags & IBV_SEND_INLINE) {
      require(part.length <= queue->size.max_inline_data, "too much data inline");
      ++adapter->inline_sends;
    }
    struct Handle* handle = base->qp_type == IBV_QPT_UD ? (struct Handle*)send->wr.ud.ah : NULL;
    const uint32_t is_signalled = !!(send->send_flags & IBV_SEND_SIGNALED);
    queue->sends[queue->sends_posted++ % queue->size.max_send_wr] =
        (struct Request){send->wr_id, part, handle, send->wr.ud.remote_qpn, is_signalled};
    if (handle) ++handle->sends;
    ++adapter->sends, adapter->sent_bytes += part.length, adapter->signalled += is_signalled;
  }
  run_sends(queue);
  return leave(adapter, began_ns, 0);
}

static int post_recv(struct ibv_qp* base, struct ibv_recv_wr* each, struct ibv_recv_wr** refused) {
  struct Queue* queue = (struct Queue*)base;
  struct Adapter* adapter = adapter_of(base->context);
  const long began_ns = enter(adapter);
  for (++adapter->post_receives; each; each = each->next) {
    const uint32_t depth = queue->size.max_recv_wr;
    require(queue->receives_posted - queue->receives_done < depth, "too many receives");
    queue->receives[queue->receives_posted++ % depth] =
        (struct Request){each->wr_id, each->num_sge ? *each->sg_list : (struct ibv_sge){0}};
  }
  flush_receives(queue);
  return leave(adapter, began_ns, 0);
}

static int poll_cq(struct ibv_cq* base, int most, struct ibv_wc* out) {
  struct Completions* completions = (struct Completions*)base;
  struct Adapter* adapter = adapter_of(base->context);
  const long began_ns = enter(adapter);
  int count = 0;
  for (++adapter->polls; count < most && completions->polled < completions->added;) {
    const struct Entry* entry = &completions->entries[completions->polled++ % base->cqe];
    struct Queue* queue = queues[entry->completion.qp_num];
    if (queue && entry->frees > queue->sends_freed) queue->sends_freed = entry->frees;
    out[count++] = entry->completion;
  }
  return leave(adapter, began_ns, count);
}

static int req_notify_cq(struct ibv_cq* base, int solicited_only) {
  struct Adapter* adapter = adapter_of(base->context);
  const long began_ns = enter(adapter);
  ++adapter->notifies, ((struct Completions*)base)->is_armed = 1;
  return leave(adapter, began_ns, 0);
}

// For tests

void release_sends(int adapter) {
  pthread_mutex_lock(&mutex);
  adapters[adapter].holds_sends = 0;
  for (int number = 1; number < queue_count; ++number) {
    if (queues[number]) run_sends(queues[number]);
  }
  pthread_mutex_unlock(&mutex);
}

void raise_event(int adapter, int type) {
  const struct ibv_async_event event = {.element.port_num = 1, .event_type = type};
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < context_count; ++i) {
    if (!contexts[i] || adapter_of(&contexts[i]->base) != &adapters[adapter]) continue;
    require(write(contexts[i]->event_writer, &event, sizeof event) > 0, "too many events");
  }
  pthread_mutex_unlock(&mutex);
}

// Devices and ports

struct ibv_device** ibv_get_device_list(int* count) {
  for (int i = 0; i < kAdapters; ++i) {
    if (!device_list[i]) sprintf(devices[i].name, "fake%d", i);
    device_list[i] = &devices[i];
  }
  return device_list;
}

void ibv_free_device_list(struct ibv_device** list) {}

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct Context* context = NEW(struct Context);
  int ends[2];
  require(pipe(ends) == 0, "too many contexts");
  context->base.device = device;
  context->base.async_fd = ends[0], context->event_writer = ends[1];
  context->base.ops.post_send = post_send, context->base.ops.post_recv = post_recv;
  context->base.ops.poll_cq = poll_cq, context->base.ops.req_notify_cq = req_notify_cq;
  pthread_mutex_lock(&mutex);
  require(context_count < kMostObjects, "too many contexts");
  contexts[context_count++] = context;
  pthread_mutex_unlock(&mutex);
  return &context->base;
}

int ibv_close_device(struct ibv_context* base) {
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < context_count; ++i) {
    if (contexts[i] == (struct Context*)base) contexts[i] = NULL;
  }
  pthread_mutex_unlock(&mutex);
  return close(base->async_fd) | close(((struct Context*)base)->event_writer);
}

int ibv_get_async_event(struct ibv_context* context, struct ibv_async_event* event) {
  return read(context->async_fd, event, sizeof *event) > 0 ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event* event) {}

int ibv_query_port(struct ibv_context* context, uint8_t port, struct _compat_ibv_port_attr* out) {
  const struct Adapter* adapter = adapter_of(context);
  struct ibv_port_attr* attributes = (struct ibv_port_attr*)out;
  attributes->state = adapter->is_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  attributes->active_mtu = IBV_MTU_4096;
  attributes->gid_tbl_len = 16;
  attributes->lid = adapter->lid;
  attributes->link_layer = adapter->is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  return 0;
}

int ibv_query_gid(struct ibv_context* context, uint8_t port, int index, union ibv_gid* gid) {
  *gid = (union ibv_gid){.raw[15] = 1 + (context->device - devices)};
  return 0;
}

int _ibv_query_gid_ex(struct ibv_context* context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry* entry, uint32_t flags, size_t bytes) {
  const long own = adapter_of(context)->gid_index;  // Before it, the same address for RoCE v1.
  if (own < 0 || (index != own && index != own - 1)) return ENODATA;
  entry->gid_type = index == own ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
  return ibv_query_gid(context, port, index, &entry->gid);
}

int ibv_query_pkey(struct ibv_context* context, uint8_t port, int index, __be16* pkey) {
  *pkey = index == adapter_of(context)->pkey_index ? 0xffff : 0;
  return 0;
}

int ibv_get_pkey_index(struct ibv_context* context, uint8_t port, __be16 pkey) {
  return pkey == 0xffff ? adapter_of(context)->pkey_index : -1;
}

// Memory, queues and routes. The small objects are never freed.

struct ibv_pd* ibv_alloc_pd(struct ibv_context* context) {
  struct ibv_pd* domain = NEW(struct ibv_pd);
  domain->context = context;
  return domain;
}

int ibv_dealloc_pd(struct ibv_pd* domain) { return 0; }

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* domain, void* start, size_t bytes, uint64_t iova,
                                unsigned access) {
  struct Adapter* adapter = adapter_of(domain->context);
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  adapter->first_touch_cores = CPU_COUNT(&cores);
  adapter->relaxed_regions += !!(access & IBV_ACCESS_RELAXED_ORDERING);
  return NEW(struct ibv_mr);
}

struct ibv_mr* ibv_reg_mr(struct ibv_pd* domain, void* start, size_t bytes, int access) {
  return ibv_reg_mr_iova2(domain, start, bytes, 0, access);
}

int ibv_dereg_mr(struct ibv_mr* region) { return 0; }

struct ibv_comp_channel* ibv_create_comp_channel(struct ibv_context* context) {
  struct Channel* channel = NEW(struct Channel);
  channel->base.fd = eventfd(0, 0);
  return &channel->base;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel* channel) { return close(channel->fd); }

int ibv_get_cq_event(struct ibv_comp_channel* channel, struct ibv_cq** queue, void** cookie) {
  eventfd_t count;
  *queue = ((struct Channel*)channel)->completions;
  return eventfd_read(channel->fd, &count);
}

void ibv_ack_cq_events(struct ibv_cq* queue, unsigned count) {}

struct ibv_cq* ibv_create_cq(struct ibv_context* context, int size, void* cookie,
                             struct ibv_comp_channel* channel, int vector) {
  struct Completions* queue = NEW(struct Completions);
  queue->base.context = context, queue->base.channel = channel, queue->base.cqe = size;
  queue->entries = calloc(size, sizeof(struct Entry));
  if (channel) ((struct Channel*)channel)->completions = &queue->base;
  return &queue->base;
}

int ibv_destroy_cq(struct ibv_cq* queue) {
  free(((struct Completions*)queue)->entries);
  return 0;
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* domain, struct ibv_qp_init_attr* wanted) {
  const long granted = adapter_of(domain->context)->inline_bytes;
  if (wanted->cap.max_inline_data > granted) wanted->cap.max_inline_data = granted;
  struct Queue* queue = NEW(struct Queue);
  queue->base.context = domain->context, queue->base.qp_type = wanted->qp_type;
  queue->base.send_cq = wanted->send_cq, queue->base.recv_cq = wanted->recv_cq;
  queue->size = wanted->cap;
  queue->sends = calloc(queue->size.max_send_wr, sizeof(struct Request));
  queue->receives = calloc(queue->size.max_recv_wr, sizeof(struct Request));
  pthread_mutex_lock(&mutex);
  require(queue_count < kMostObjects, "too many queue pairs");
  queues[queue->base.qp_num = queue_count++] = queue;
  pthread_mutex_unlock(&mutex);
  return &queue->base;
}

int ibv_destroy_qp(struct ibv_qp* base) {
  struct Queue* queue = (struct Queue*)base;
  pthread_mutex_lock(&mutex);
  require(!queue->group.raw[0], "a queue pair was destroyed while attached to a group");
  drop_requests(queue);
  queues[base->qp_num] = NULL;
  pthread_mutex_unlock(&mutex);
  free(queue->sends), free(queue->receives);
  return 0;
}

static int find_route(struct Adapter* adapter) {
  ++adapter->route_tries;
  usleep(adapter->route_delay_us);
  return take(&adapter->failing_routes) ? ETIMEDOUT : 0;
}

int ibv_modify_qp(struct ibv_qp* base, struct ibv_qp_attr* attributes, int fields) {
  struct Queue* queue = (struct Queue*)base;
  struct Adapter* adapter = adapter_of(base->context);
  const enum ibv_qp_state from = base->state, to = attributes->qp_state;
  if (fields & IBV_QP_AV) {
    if (find_route(adapter)) return ETIMEDOUT;
    adapter->sl = attributes->ah_attr.sl;
    adapter->traffic_class = attributes->ah_attr.grh.traffic_class;
  }
  const long began_ns = enter(adapter);
  const int is_allowed =
      to == from + 1 || (to == IBV_QPS_RTS && (from == IBV_QPS_RTS || from == IBV_QPS_SQE));
  if (to == IBV_QPS_RESET) {
    drop_requests(queue);
  } else if (!is_allowed || from != queue->state) {
    return leave(adapter, began_ns, EINVAL);
  }
  if (fields & IBV_QP_PKEY_INDEX) queue->pkey_index = attributes->pkey_index;
  base->state = queue->state = to;
  return leave(adapter, began_ns, 0);
}

int ibv_query_qp(struct ibv_qp* base, struct ibv_qp_attr* attributes, int fields,
                 struct ibv_qp_init_attr* unused) {
  attributes->qp_state = base->state = ((struct Queue*)base)->state;
  return 0;
}

struct ibv_ah* ibv_create_ah(struct ibv_pd* domain, struct ibv_ah_attr* route) {
  if ((errno = find_route(adapter_of(domain->context)))) return NULL;
  struct Handle* handle = NEW(struct Handle);
  handle->route = *route;
  return &handle->base;
}

int ibv_destroy_ah(struct ibv_ah* handle) {
  require(!((struct Handle*)handle)->sends, "an address handle was destroyed before its sends");
  return 0;
}

// Multicast. Adapter N has the addresses 10.N.*.

int ibv_attach_mcast(struct ibv_qp* queue, const union ibv_gid* group, uint16_t lid) {
  ((struct Queue*)queue)->group = *group;
  return 0;
}

int ibv_detach_mcast(struct ibv_qp* queue, const union ibv_gid* group, uint16_t lid) {
  return ibv_attach_mcast(queue, &(union ibv_gid){0}, lid);
}

struct rdma_event_channel* rdma_create_event_channel(void) {
  struct GroupEvents* events = NEW(struct GroupEvents);
  events->base.fd = eventfd(0, 0);
  return &events->base;
}

void rdma_destroy_event_channel(struct rdma_event_channel* events) { close(events->fd); }

int rdma_create_id(struct rdma_event_channel* events, struct rdma_cm_id** id, void* cookie,
                   enum rdma_port_space space) {
  *id = NEW(struct rdma_cm_id);
  (*id)->channel = events;
  return 0;
}

int rdma_destroy_id(struct rdma_cm_id* id) { return 0; }

int rdma_bind_addr(struct rdma_cm_id* id, struct sockaddr* address) {
  id->verbs = NEW(struct ibv_context);
  id->verbs->device = &devices[ntohl(((struct sockaddr_in*)address)->sin_addr.s_addr) >> 16 & 255];
  id->port_num = 1;
  id->route.addr.addr.ibaddr.pkey = 0xffff;
  return 0;
}

// The group comes with a rate, a level and a class, as from a subnet manager or an old kernel.
int rdma_join_multicast(struct rdma_cm_id* id, struct sockaddr* group, void* cookie) {
  struct Adapter* adapter = adapter_of(id->verbs);
  struct rdma_cm_event* event = &((struct GroupEvents*)id->channel)->event;
  struct ibv_ah_attr* route = &event->param.ud.ah_attr;
  event->event = RDMA_CM_EVENT_MULTICAST_JOIN;
  event->param.ud.qp_num = kMulticastQp;
  *route = (struct ibv_ah_attr){.static_rate = IBV_RATE_40_GBPS, .sl = 7, .is_global = 1};
  route->grh.traffic_class = 99, route->grh.sgid_index = adapter->gid_index;
  route->grh.dgid.global.subnet_prefix = 0xff;
  route->grh.dgid.global.interface_id = ((struct sockaddr_in*)group)->sin_addr.s_addr;
  ++adapter->joins, adapter->in_group = 1;
  return eventfd_write(id->channel->fd, 1);
}

int rdma_leave_multicast(struct rdma_cm_id* id, struct sockaddr* group) { return 0; }

int rdma_get_cm_event(struct rdma_event_channel* events, struct rdma_cm_event** event) {
  eventfd_t count;
  *event = &((struct GroupEvents*)events)->event;
  return eventfd_read(events->fd, &count);
}

int rdma_ack_cm_event(struct rdma_cm_event* event) { return 0; }
