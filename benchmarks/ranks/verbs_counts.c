// Helps on_stand_in.py count. Preloaded, it adds up the bytes that the engines' threads give to
// memcpy and memmove. Under callgrind, it starts and stops the counting of instructions.
#include <string.h>
#include <strings.h>
#include <sys/prctl.h>
#include <valgrind/callgrind.h>

long copied_bytes;

void* memmove(void* to, const void* from, size_t bytes) {
  char thread[16];
  prctl(PR_GET_NAME, thread);
  if (!strcmp(thread, "ibsync-engine")) __atomic_fetch_add(&copied_bytes, bytes, __ATOMIC_RELAXED);
  bcopy(from, to, bytes);
  return to;
}

void* memcpy(void* to, const void* from, size_t bytes) { return memmove(to, from, bytes); }

void count_instructions(int on) {
  if (on) CALLGRIND_START_INSTRUMENTATION;
  if (!on) CALLGRIND_STOP_INSTRUMENTATION;
}
