// The most that test hosts at 1 Gbit/s and an MTU of 1500 carry: the engine's mix of unicast and
// multicast, with no feedback, repair or arithmetic. Prints the payload received, in bit/s.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { kDatagramBytes = 1448, kPayloadBytes = 1408, kBatch = 44 };
static const double kOfferedBits = 0.93e9, kWarmUpS = 1, kTimedS = 3;

static double now_s(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void require(int failed, const char* what) {
  if (failed) perror(what), exit(1);
}

static int open_socket(struct sockaddr_in address, struct in_addr group) {
  const int fd = socket(AF_INET, SOCK_DGRAM, 0), room = 4 << 20, segment = kDatagramBytes, off = 0;
  const struct ip_mreq membership = {.imr_multiaddr = group};
  require(bind(fd, (struct sockaddr*)&address, sizeof address), "bind");
  require(setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room) ||
              setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof room) ||
              setsockopt(fd, SOL_UDP, UDP_SEGMENT, &segment, sizeof segment) ||
              setsockopt(fd, IPPROTO_IP, IP_MULTICAST_LOOP, &off, sizeof off) ||
              setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership, sizeof membership),
          "setsockopt");
  return fd;
}

int main(void) {
  const int node = atoi(getenv("NODE")), nodes = atoi(getenv("NODES"));
  const struct in_addr group = {inet_addr("239.1.1.1")};
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7100)};
  const int fd = open_socket(address, group);

  static char outbox[kBatch][kDatagramBytes], inbox[kBatch][kDatagramBytes];
  static struct iovec vectors[kBatch];
  static struct mmsghdr messages[kBatch];
  for (int i = 0; i < kBatch; ++i) {
    vectors[i] = (struct iovec){inbox[i], kDatagramBytes};
    messages[i].msg_hdr = (struct msghdr){.msg_iov = &vectors[i], .msg_iovlen = 1};
  }

  // A host sends a batch to each other host and then one to all, so it receives 2 (N - 1) for N.
  const double batch_s = 8.0 * kBatch * kPayloadBytes * 2 * (nodes - 1) / nodes / kOfferedBits;
  const double began_s = now_s();
  long batches = 0, received = 0;
  for (double age_s; (age_s = now_s() - began_s) < kTimedS + 2 * kWarmUpS;) {
    const int due = batches * batch_s < age_s;
    if (due) {
      const int to = batches++ % nodes;
      address.sin_addr.s_addr = to == node ? group.s_addr : htonl(inet_network("10.78.0.1") + to);
      require(sendto(fd, outbox, sizeof outbox, 0, (struct sockaddr*)&address, sizeof address) < 0,
              "sendto");
    }
    for (int count; (count = recvmmsg(fd, messages, kBatch, MSG_DONTWAIT, NULL)) > 0;) {
      if (age_s > kWarmUpS && age_s < kWarmUpS + kTimedS) received += count;
      if (count < kBatch) break;
    }
    if (!due) usleep(200);
  }
  printf("%f\n", 8.0 * received * kPayloadBytes / kTimedS);
}
