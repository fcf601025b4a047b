// Stands between a program and libibverbs, and refuses on Soft-RoCE what AWS's EFA refuses.
// efa.py loads it. A send that EFA would not take ends the process, so that none goes unnoticed.
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

#undef ibv_reg_mr

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

enum { kMostSends = 512, kRoutableGid = 1 };

static int (*real_post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);

static void* refuse(int error) {
  errno = error;
  return NULL;
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* first, struct ibv_send_wr** refused) {
  for (const struct ibv_send_wr* send = first; send; send = send->next) {
    if ((send->opcode != IBV_WR_SEND && send->opcode != IBV_WR_SEND_WITH_IMM) ||
        (send->send_flags & ~IBV_SEND_INLINE) != IBV_SEND_SIGNALED || send->num_sge > 2) {
      fputs("EFA would refuse this send\n", stderr);
      abort();
    }
  }
  return real_post_send(qp, first, refused);
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct ibv_context* context = REAL(ibv_open_device)(device);
  if (context) {
    real_post_send = context->ops.post_send;
    context->ops.post_send = post_send;
  }
  return context;
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* domain, struct ibv_qp_init_attr* wanted) {
  if (wanted->qp_type != IBV_QPT_UD || wanted->srq) return refuse(EOPNOTSUPP);
  if (wanted->cap.max_send_wr > kMostSends || wanted->cap.max_inline_data > 32) {
    return refuse(EINVAL);
  }
  return REAL(ibv_create_qp)(domain, wanted);
}

// The first EFA devices have neither completion events nor remote access.
struct ibv_cq* ibv_create_cq(struct ibv_context* context, int size, void* cookie,
                             struct ibv_comp_channel* events, int vector) {
  return events ? refuse(EOPNOTSUPP) : REAL(ibv_create_cq)(context, size, cookie, NULL, vector);
}

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* domain, void* start, size_t bytes, uint64_t iova,
                                unsigned access) {
  if (access & ~(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_OPTIONAL_RANGE)) return refuse(EOPNOTSUPP);
  return REAL(ibv_reg_mr_iova2)(domain, start, bytes, iova, access);
}

struct ibv_mr* ibv_reg_mr(struct ibv_pd* domain, void* start, size_t bytes, int access) {
  return ibv_reg_mr_iova2(domain, start, bytes, (uintptr_t)start, access);
}

// EFA has one GID. efa.py shows Soft-RoCE's routable one in its place.
struct ibv_ah* ibv_create_ah(struct ibv_pd* domain, struct ibv_ah_attr* where) {
  if (!where->is_global || where->port_num != 1 || where->grh.sgid_index) return refuse(EINVAL);
  struct ibv_ah_attr routable = *where;
  routable.grh.sgid_index = kRoutableGid;
  return REAL(ibv_create_ah)(domain, &routable);
}

int ibv_attach_mcast(struct ibv_qp* qp, const union ibv_gid* group, uint16_t lid) {
  return EOPNOTSUPP;
}

void* rdma_create_event_channel(void) { return refuse(ENODEV); }
