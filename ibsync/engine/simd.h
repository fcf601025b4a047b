// IBSYNC_KERNEL compiles a function once for each instruction set; the loader picks the widest.
#pragma once

// The sanitizers' run times are not yet set up when the loader makes that choice.
#if defined(__x86_64__) && defined(__gnu_linux__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define IBSYNC_KERNEL __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define IBSYNC_KERNEL
#endif
