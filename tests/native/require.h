// The native tests' assertion.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace ibsync {

inline void require(bool holds, const char* text) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", text);
  std::exit(1);
}

}  // namespace ibsync
